"""The small endpoints: models, health and metrics."""

import asyncio
from typing import Any

from litestar import Response, get

from gateway.core.fleet import Fleet
from gateway.domain import Refusal
from gateway.http.asgi import path_as_sent
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest, any_key, gateway_of, no_foreign_page
from gateway.relay.call import may_use, split_suffix


@get("/healthz")
async def healthz() -> dict[str, str]:
    return {"status": "ok"}


@get("/readyz")
async def readyz(request: AnyRequest) -> Response[dict[str, str]]:
    state = gateway_of(request).state
    return Response({"status": state}, status_code=200 if state == "ready" else 503)


@get("/metrics", guards=[no_foreign_page])
async def metrics(request: AnyRequest) -> Response[bytes]:
    gateway = gateway_of(request)
    await gateway.snapshot()
    return Response(await asyncio.to_thread(gateway.metrics.render), media_type="text/plain; version=0.0.4")


@get("/v1/models", guards=[any_key])
async def models(request: AnyRequest) -> dict[str, Any]:
    gateway = gateway_of(request)
    fleet, names = gateway.driver.fleet, _allowed_names(request)
    # The other spellings of a discovered model would only be clutter.
    listed = [name for name in names if fleet.names[name] in fleet.config.routes or fleet.names[name] == name]
    return {"object": "list", "data": [_card(gateway, name, fleet.names[name]) for name in sorted(listed)]}


@get("/v1/models/{name:path}", guards=[any_key])
async def model(request: AnyRequest) -> dict[str, Any]:
    gateway, names = gateway_of(request), _allowed_names(request)
    asked = path_as_sent(request.scope).removeprefix("/v1/models/")
    name, _ = split_suffix(asked, names)
    if name not in names:
        raise Refusal(404, "model_not_found", f"There is no model `{asked[:100]}`. See /v1/models.", param="model")
    return _card(gateway, asked, gateway.driver.fleet.names[name])


ROUTES = (healthz, readyz, metrics, models, model)


def _allowed_names(request: AnyRequest) -> set[str]:
    names = gateway_of(request).driver.fleet.names
    return {name for name, route in names.items() if may_use(request.auth, route, names)}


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
