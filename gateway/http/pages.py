"""The small endpoints: models, health and metrics."""

import asyncio
from typing import Any

from litestar import Response, get

from gateway.core.fleet.inventory import Fleet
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


@get(["/health", "/v1/health"])
async def health(request: AnyRequest) -> dict[str, str]:
    """Readiness, where and how the clients of llama.cpp and vLLM look for it."""
    if (state := gateway_of(request).state) != "ready":
        code = "shutting_down" if state == "stopping" else "no_lane_available"
        raise Refusal(503, code, f"This gateway is {state}.", retry_after=1)
    return {"status": "ok"}


@get("/metrics", guards=[no_foreign_page])
async def metrics(request: AnyRequest) -> Response[bytes]:
    gateway = gateway_of(request)
    await gateway.snapshot()
    page = await asyncio.to_thread(gateway.metrics.render, name_keys=gateway.access.is_admin(request.headers))
    return Response(page, media_type="text/plain; version=0.0.4")


@get("/v1/models", guards=[any_key])
async def models(request: AnyRequest) -> dict[str, Any]:
    gateway = gateway_of(request)
    routes = gateway.driver.fleet.names
    return {"object": "list", "data": [_card(gateway, name, routes[name]) for name in listed_names(request)]}


@get("/v1/models/{name:path}", guards=[any_key])
async def model(request: AnyRequest) -> dict[str, Any]:
    gateway, names = gateway_of(request), allowed_names(request)
    asked = path_as_sent(request.scope).removeprefix("/v1/models/")
    name, _ = split_suffix(asked, names)
    if name not in names:
        raise no_such_model(asked)
    return _card(gateway, asked, gateway.driver.fleet.names[name])


ROUTES = (healthz, readyz, health, metrics, models, model)


def no_such_model(name: str) -> Refusal:
    return Refusal(404, "model_not_found", f"There is no model `{name[:100]}`. See /v1/models.", param="model")


def listed_names(request: AnyRequest) -> list[str]:
    """The other spellings of a discovered model would only be clutter."""
    fleet = gateway_of(request).driver.fleet
    return sorted(n for n in allowed_names(request) if fleet.names[n] in fleet.config.routes or fleet.names[n] == n)


def allowed_names(request: AnyRequest) -> set[str]:
    names = gateway_of(request).driver.fleet.names
    return {name for name, route in names.items() if may_use(request.auth, route, names)}


def _card(gateway: Gateway, name: str, route: str) -> dict[str, Any]:
    context = context_of(gateway.driver.fleet, route)
    card = {"id": name, "object": "model", "created": int(gateway.started_at), "owned_by": "pacelane"}
    return card | {"context_length": context, "max_model_len": context}  # clients look under one or the other


def context_of(fleet: Fleet, name: str) -> int | None:
    """The longest prompt that the route is sure to take."""
    route = fleet.routes[name]
    if parts := route.settings.parts(asked=False):
        return min(filter(None, (context_of(fleet, part) for part in parts)), default=None)
    return max(filter(None, (lane.listed_context for lane in route.all_lanes)), default=None)
