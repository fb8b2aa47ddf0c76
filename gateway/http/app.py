"""The litestar app: its routes, CORS and errors."""

import re
from functools import lru_cache, partial
from typing import Any

from litestar import Litestar, Response
from litestar.config.cors import CORSConfig
from litestar.datastructures import State
from litestar.exceptions import HTTPException, ValidationException

from gateway.domain import Refusal, invalid, without_frames
from gateway.http import admin, batches, dashboard, files, history, inference, ollama_pages, pages
from gateway.http.asgi import App, Receive, Send, path_as_sent
from gateway.http.client import JSON, id_headers, retry_headers
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest
from gateway.protocols import PROTOCOLS
from gateway.protocols.fields import encode
from gateway.protocols.ollama.replies import error_of
from gateway.protocols.stream import openai_error
from gateway.relay.serve import internal_error, new_request_id

EXPOSED_HEADERS = [
    "x-request-id", "request-id", "retry-after", "x-should-retry", "x-pacelane-lane", "x-pacelane-route",
    "x-pacelane-wait-ms", "x-pacelane-predicted-speed", "x-pacelane-below-floor", "x-pacelane-trimmed",
    "x-incomplete", "x-last-line",
]  # fmt: skip


def create_app(gateway: Gateway) -> App:
    """Returns the gateway's ASGI app. litestar's CORS is fixed, so a reload that changes the origins builds it anew."""
    litestar_for = lru_cache(maxsize=1)(partial(_litestar, gateway))
    litestar_for(gateway.access.origins)

    async def app(scope: Any, receive: Receive, send: Send) -> None:
        if scope["method"] == "OPTIONS":
            send = _allowing_private_network(send)
        await litestar_for(gateway.access.origins)(scope, receive, send)

    return app


async def use_https(scope: Any, receive: Receive, send: Send) -> None:
    """The app for a client that sends plain HTTP to a port that serves TLS."""
    body = encode(openai_error(invalid("This port serves TLS. Use https://.")))
    headers = [*JSON, (b"content-length", b"%d" % len(body)), (b"connection", b"close")]
    await send({"type": "http.response.start", "status": 400, "headers": headers})
    await send({"type": "http.response.body", "body": body})


def _litestar(gateway: Gateway, origins: frozenset[str]) -> Litestar:
    cors = CORSConfig(
        allow_origins=[],
        allow_origin_regex=".*" if "*" in origins else f"(?i:{'|'.join(map(re.escape, origins))})",
        allow_methods=["GET", "HEAD", "POST", "DELETE"],
        expose_headers=EXPOSED_HEADERS,
    )
    return Litestar(
        [
            *inference.routes(gateway),
            *pages.ROUTES,
            *dashboard.ROUTES,
            files.router,
            batches.router,
            batches.admin_router,
            admin.router,
            history.router,
            ollama_pages.router,
        ],
        state=State({"gateway": gateway}),
        cors_config=cors,
        exception_handlers={
            Refusal: _refused,
            ValidationException: _bad_parameter,
            HTTPException: _not_served,
            Exception: _failed,
        },
        openapi_config=None,
        logging_config=None,
    )


def _allowing_private_network(send: Send) -> Send:
    """Adds a header that litestar's CORS lacks. It means nothing to an origin that is not allowed."""

    async def send_with_header(message: Any) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (b"access-control-allow-private-network", b"true")]
        await send(message)

    return send_with_header


def _refused(request: AnyRequest, refusal: Refusal) -> Response[dict[str, Any]]:
    without_frames(refusal)
    headers = id_headers(new_request_id(), path_as_sent(request.scope)) | retry_headers(refusal)
    body = openai_error(refusal)
    return Response(
        error_of(body) if path_as_sent(request.scope).startswith("/api/") else body,
        status_code=refusal.status,
        headers=headers,
    )


def _failed(request: AnyRequest, error: Exception) -> Response[dict[str, Any]]:
    return _refused(request, internal_error("a request", error))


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
