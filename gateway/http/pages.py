"""The small endpoints: models, health, metrics and the dashboard's files."""

import asyncio
from importlib.resources import files
from pathlib import PurePath
from typing import Any

from litestar import Request, Response, get
from litestar.datastructures import State
from litestar.response import Redirect

from gateway.core.fleet import Fleet
from gateway.domain import Refusal
from gateway.http.gateway import Gateway
from gateway.relay.call import may_use, split_suffix

AnyRequest = Request[Any, Any, State]
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def gateway_of(request: AnyRequest) -> Gateway:
    return request.app.state.gateway  # type: ignore[no-any-return]


def tail_of(request: AnyRequest, prefix: str) -> str:
    """The rest of the path as it was sent. Names may hold slashes, which the router would tidy away."""
    return str(request.state.path).removeprefix(prefix)


@get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@get("/readyz")
async def readyz(request: AnyRequest) -> Response[dict[str, str]]:
    state = gateway_of(request).state
    return Response({"status": state}, status_code=200 if state == "ready" else 503)


@get("/metrics")
async def metrics(request: AnyRequest) -> Response[bytes]:
    gateway = gateway_of(request)
    gateway.access.check_open_page(request.headers)
    await gateway.snapshot()
    return Response(await asyncio.to_thread(gateway.metrics.render), media_type="text/plain; version=0.0.4")


@get("/v1/models")
async def models(request: AnyRequest) -> dict[str, Any]:
    gateway = gateway_of(request)
    fleet, names = gateway.driver.fleet, _allowed_names(request)
    # The other spellings of a discovered model would only be clutter.
    listed = [name for name in names if fleet.config.routes or fleet.names[name] == name]
    return {"object": "list", "data": [_card(gateway, name, fleet.names[name]) for name in sorted(listed)]}


@get("/v1/models/{name:path}")
async def model(request: AnyRequest) -> dict[str, Any]:
    gateway, asked, names = gateway_of(request), tail_of(request, "/v1/models/"), _allowed_names(request)
    name, _ = split_suffix(asked, names)
    if name not in names:
        raise Refusal(404, "model_not_found", f"There is no model `{asked[:100]}`. See /v1/models.", param="model")
    return _card(gateway, asked, gateway.driver.fleet.names[name])


@get("/")
async def home() -> Redirect:
    return Redirect("ui")


@get(["/ui", "/ui/{name:str}"])
async def dashboard(request: AnyRequest) -> Response[bytes]:
    name = tail_of(request, "/ui")
    if name == "/":
        return Redirect("../ui")
    pages = {f"/{file.name}": file for file in files("gateway.http").joinpath("ui").iterdir()}
    page = pages.get(name or "/index.html")
    if page is None or (kind := MEDIA_TYPES.get(PurePath(page.name).suffix)) is None:
        raise Refusal(404, "not_found", "The dashboard has no such file.")
    return Response(page.read_bytes(), media_type=kind, headers=PAGE_HEADERS)


def _allowed_names(request: AnyRequest) -> set[str]:
    gateway = gateway_of(request)
    _, key = gateway.access.authenticate(request.headers)
    names = gateway.driver.fleet.names
    return {name for name, route in names.items() if may_use(key, route, names)}


def _card(gateway: Gateway, name: str, route: str) -> dict[str, Any]:
    context = _context(gateway.driver.fleet, route)
    card = {"id": name, "object": "model", "created": int(gateway.started_at), "owned_by": "pacelane"}
    return card | {"context_length": context, "max_model_len": context}  # clients look under one or the other


def _context(fleet: Fleet, name: str) -> int | None:
    """The longest prompt that the route is sure to take."""
    route = fleet.routes[name]
    if parts := route.settings.parts(asked=False):
        return min(filter(None, (_context(fleet, part) for part in parts)), default=None)
    return max(filter(None, (lane.listed_context for lane in route.all_lanes)), default=None)
