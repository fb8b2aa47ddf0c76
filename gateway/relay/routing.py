"""Which route a model's name means, and what to say when there is none."""

import difflib

from gateway.config.models import Key
from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.domain import Refusal, State, invalid
from gateway.relay.call import may_use, split_suffix

INFILL_ROUTE = "infill"


def names_a_route(fleet: Fleet, model: str) -> bool:
    return split_suffix(model, fleet.names)[0] in fleet.names


def silent_lanes(fleet: Fleet) -> list[Lane]:
    """Those whose servers have not listed their models yet."""
    return [lane for lane in fleet.undiscovered() if lane.server.state is not State.UP]


def route_for(fleet: Fleet, key: Key | None, name: str) -> Route:
    """Raises a Refusal, whose status is 503 if a silent server may yet have the model."""
    if name in fleet.names:
        route = fleet.routes[fleet.names[name]]
        if not may_use(key, route.name, fleet.names):
            raise Refusal(403, "route_forbidden", f"This key may not use `{name}`.", param="model")
        return route
    shown = name[:100].encode(errors="replace").decode()
    if silent := silent_lanes(fleet):
        why = "; ".join(f"{lane.name}: {lane.state} {lane.condition.detail}".strip() for lane in silent[:20])
        raise Refusal(503, "no_lane_available", f"No server that is up has `{shown}`. {why}.", retry_after=2)
    message = f"There is no model `{shown}`. {nearest_routes(fleet, key, name)}"
    raise Refusal(404, "model_not_found", message, param="model")


def route_for_infill(fleet: Fleet, key: Key | None) -> str:
    """The name that a request to /infill means if it gives none, as editors' plugins do. Raises a Refusal."""
    if INFILL_ROUTE in fleet.names:
        return INFILL_ROUTE
    allowed = [route for route in fleet.routes.values() if may_use(key, route.name, fleet.names)]
    able = [route for route in allowed if any(lane.server.engine.infills for lane in route.all_lanes)] or allowed
    if len(able) == 1:
        return able[0].name
    raise invalid(f"Give a `model`, or give the route for code the alias `{INFILL_ROUTE}`.", "model")


def nearest_routes(fleet: Fleet, key: Key | None, name: str) -> str:
    """A sentence, which does not repeat the name."""
    allowed = [each for each, route in fleet.names.items() if may_use(key, route, fleet.names)]
    nearest = ", ".join(difflib.get_close_matches(name[:100], allowed, n=5, cutoff=0))
    return f"The nearest routes are: {nearest}." if nearest else "There is no route for this key."
