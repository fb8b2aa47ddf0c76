"""Applies a route's `defaults`, `overrides` and `max_tokens` to a request."""

from collections.abc import Mapping
from typing import Any

from gateway.config.models import LIMIT_FIELDS, Route
from gateway.protocols.fields import EXTRA_PARAMS, Body, field, token_limit
from gateway.protocols.request import Request


def changes_requests(route: Route) -> bool:
    return bool(route.defaults or route.overrides or route.max_tokens)


def apply(route: Route, request: Request) -> Request:
    """Applies a route's settings to a request. Raises a Refusal if the result is not valid."""
    names = [name for name in {**route.defaults, **route.overrides} if name not in LIMIT_FIELDS]
    given = {name: field(request.body, name) for name in names}
    merged = _merge(_merge(route.defaults, given), route.overrides)
    changed: Body = {name: merged[name] for name in names}
    if request.limit_fields and (limit := _limit(route, request.max_tokens)):
        # An engine may go by any of the names that it is sent.
        sent = (name for name in LIMIT_FIELDS if name in request.body)
        changed |= dict.fromkeys([request.limit_fields[0], *sent], limit)
    if isinstance(extra := changed.get(EXTRA_PARAMS, field(request.body, EXTRA_PARAMS)), dict):
        changed[EXTRA_PARAMS] = _within_route(extra, route)
    return request.with_fields(changed)


def _within_route(extra: Body, route: Route) -> Body:
    """Holds `extra_params` to the route's overrides and ceiling, which it would otherwise replace."""
    held = _merge(extra, {name: value for name, value in route.overrides.items() if name in extra})
    for name in held.keys() & LIMIT_FIELDS:
        asked = token_limit(held[name]) if isinstance(held[name], int | float) else None
        held[name] = _limit(route, asked) or held[name]
    return held


def _merge(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Merges objects field by field. A null counts as not given."""
    merged = dict(lower)
    for name, value in upper.items():
        if isinstance(value, dict) and isinstance(merged.get(name), dict):
            merged[name] = _merge(merged[name], value)
        elif value is not None:
            merged[name] = value
    return merged


def _limit(route: Route, asked: int | None) -> int | None:
    """A token limit means the same under any API's name for it."""
    default, override = (
        next((fields[name] for name in LIMIT_FIELDS if name in fields), None)
        for fields in (route.defaults, route.overrides)
    )
    return min(filter(None, (override or asked or default, route.max_tokens)), default=None)
