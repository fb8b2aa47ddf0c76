"""The litestar app: its routes, CORS and errors, and what every request needs of its connection."""

from typing import Any

from litestar import Litestar, Response
from litestar.config.cors import CORSConfig
from litestar.datastructures import State
from litestar.exceptions import HTTPException, ValidationException

from gateway.domain import Refusal, invalid
from gateway.http import admin, dashboard, history, inference, ollama_pages, pages
from gateway.http.asgi import App, Receive, Send, path_as_sent
from gateway.http.client import id_headers, retry_headers
from gateway.http.connection import ClientConnection, connection_of
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest
from gateway.http.upload import Upload
from gateway.protocols import PROTOCOLS
from gateway.protocols.ollama.replies import error_of
from gateway.protocols.stream import openai_error
from gateway.relay.errors import without_frames
from gateway.relay.serve import new_request_id

EXPOSED_HEADERS = [
    "x-request-id", "request-id", "retry-after", "x-should-retry", "x-pacelane-lane", "x-pacelane-route",
    "x-pacelane-wait-ms", "x-pacelane-predicted-speed", "x-pacelane-below-floor", "x-pacelane-trimmed",
]  # fmt: skip


class ReloadableCors(CORSConfig):
    """Takes the origins from the config that is in force."""

    def __init__(self, gateway: Gateway) -> None:
        super().__init__(allow_origins=[], allow_methods=["GET", "HEAD", "POST"], expose_headers=EXPOSED_HEADERS)
        self._gateway = gateway

    def is_origin_allowed(self, origin: str) -> bool:
        return self._gateway.access.lists_origin(origin)


def create_app(gateway: Gateway) -> App:
    litestar = Litestar(
        [
            *inference.routes(gateway),
            *pages.ROUTES,
            *dashboard.ROUTES,
            admin.router,
            history.router,
            ollama_pages.router,
        ],
        state=State({"gateway": gateway}),
        cors_config=ReloadableCors(gateway),
        exception_handlers={Refusal: _refused, ValidationException: _bad_parameter, HTTPException: _not_served},
        openapi_config=None,
        logging_config=None,
    )

    async def app(scope: Any, receive: Receive, send: Send) -> None:
        connection = connection_of(scope)
        scope["state"]["send_part"] = send
        send = _with_own_headers(send, connection, scope["method"])
        # A copy, since the server goes by the original: it is what leaves the body out of a reply to HEAD.
        scope = scope | {"method": "GET" if scope["method"] == "HEAD" else scope["method"]}
        try:
            if connection.body_has_come:
                await litestar(scope, receive, send)
            else:
                upload = Upload(receive, send, expects_continue=b"expect" in dict(scope["headers"]))
                await litestar(scope, upload.receive, upload.send)
                await upload.finish()
        finally:
            del scope["state"]["send_part"]  # it refers back to the scope, which would then wait for the collector
            connection.request_ended()

    return app


def _with_own_headers(send: Send, connection: ClientConnection, method: str) -> Send:
    async def send_with_headers(message: Any) -> None:
        if message["type"] == "http.response.start":
            if connection.closes_after_reply:
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            if method == "OPTIONS":  # litestar's CORS lacks this. It means nothing to an origin that is not allowed.
                message["headers"] = [*message["headers"], (b"access-control-allow-private-network", b"true")]
        await send(message)

    return send_with_headers


def _refused(request: AnyRequest, refusal: Refusal) -> Response[dict[str, Any]]:
    without_frames(refusal)
    headers = id_headers(new_request_id(), path_as_sent(request.scope)) | retry_headers(refusal)
    body = openai_error(refusal)
    return Response(
        error_of(body) if path_as_sent(request.scope).startswith("/api/") else body,
        status_code=refusal.status,
        headers=headers,
    )


def _bad_parameter(request: AnyRequest, error: ValidationException) -> Response[dict[str, Any]]:
    if not isinstance(error.extra, list):
        return _refused(request, invalid(error.detail))
    name, problem = error.extra[0]["key"], error.extra[0]["message"]
    return _refused(request, invalid(f"`{name}` is not valid. {problem}.", name))


def _not_served(request: AnyRequest, error: HTTPException) -> Response[dict[str, Any]]:
    path = path_as_sent(request.scope)
    if error.status_code == 405:
        return _refused(request, Refusal(405, "method_not_allowed", f"{path[:100]} does not take {request.method}."))
    if error.status_code == 400:
        return _refused(request, invalid(f"{error.detail}."))
    hint = " The base URL must end in /v1." if path.strip("/") in (*PROTOCOLS, "models") else ""
    return _refused(request, Refusal(error.status_code, "not_found", f"{path[:100]} is not served here.{hint}"))
