"""The ASGI app. Inference goes straight to its raw handler; all else goes to litestar."""

from collections.abc import Awaitable, Callable
from typing import Any

from litestar import Litestar, Response
from litestar.datastructures import State
from litestar.exceptions import HTTPException

from gateway.domain import Refusal
from gateway.http import admin, inference, pages
from gateway.http.asgi import Headers, Receive, Send
from gateway.http.client import id_headers, retry_headers
from gateway.http.connection import Exchange
from gateway.http.gateway import Gateway
from gateway.http.upload import Upload
from gateway.protocols import ADAPTERS
from gateway.protocols.adapter import Adapter
from gateway.relay.errors import without_frames

INFERENCE = {f"/v1/{api}{slash}": adapter for api, adapter in ADAPTERS.items() for slash in ("", "/")}
HANDLERS = (
    pages.healthz, pages.readyz, pages.metrics, pages.models, pages.model, pages.home, pages.dashboard,
    admin.status, admin.record, admin.dry_run, admin.lane_action,
)  # fmt: skip


def create_app(gateway: Gateway) -> Callable[[Any, Receive, Send], Awaitable[None]]:
    rest = Litestar(
        HANDLERS,
        state=State({"gateway": gateway}),
        exception_handlers={Refusal: _refused, HTTPException: _not_served},
        openapi_config=None,
        logging_config=None,
    )

    async def app(scope: Any, receive: Receive, send: Send) -> None:
        headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        exchange = scope["state"].pop("exchange")  # or it and the scope would form a cycle
        if not exchange.chunked:
            send = exchange.without_chunks(send)
        if exchange.body_has_come:
            return await route(scope, headers, exchange, receive, send)
        upload = Upload(receive, send, expects_continue="expect" in headers)
        await route(scope, headers, exchange, upload.receive, upload.send)
        return await upload.finish()

    async def route(scope: Any, headers: dict[str, str], exchange: Exchange, receive: Receive, send: Send) -> None:
        if "origin" in headers and (cors := gateway.access.cors(headers)):
            exchange.headers, send = cors, _adding(cors, send)
            if scope["method"] == "OPTIONS":
                await send({"type": "http.response.start", "status": 204})
                return await send({"type": "http.response.body"})
        if scope["method"] == "POST" and (api := INFERENCE.get(scope["path"])):
            return await inference.serve(gateway, api, headers, exchange, receive, send)
        scope["state"]["path"] = scope["path"]
        if scope["method"] == "HEAD":
            scope = scope | {"method": "GET"}  # the server, which keeps the original, leaves the body out
        return await rest(scope, receive, send)

    return app


def _adding(headers: Headers, send: Send) -> Send:
    async def send_with_headers(message: Any) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *headers]
        await send(message)

    return send_with_headers


def _refused(request: pages.AnyRequest, refusal: Refusal) -> Response[dict[str, Any]]:
    without_frames(refusal)
    headers = id_headers(inference.new_request_id(), request.state.path) | retry_headers(refusal)
    return Response(Adapter.error(refusal), status_code=refusal.status, headers=headers)


def _not_served(request: pages.AnyRequest, error: HTTPException) -> Response[dict[str, Any]]:
    path = str(request.state.path)
    if path in INFERENCE or error.status_code == 405:
        return _refused(request, Refusal(405, "method_not_allowed", f"{path[:100]} does not take {request.method}."))
    hint = " The base URL must end in /v1." if f"/v1{path}" in (*INFERENCE, "/v1/models") else ""
    return _refused(request, Refusal(error.status_code, "not_found", f"{path[:100]} is not served here.{hint}"))
