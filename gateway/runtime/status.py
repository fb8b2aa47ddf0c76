"""The driver's part of /admin/status."""

import heapq
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from gateway.core.lane import OWN_ROUTE, Route
from gateway.core.queue import Waiter
from gateway.core.rules import reserve
from gateway.core.speed.curve import KNOWN
from gateway.domain import Api, Lease
from gateway.hardware.findings import Finding, Seen, find
from gateway.runtime.driver import Driver
from gateway.runtime.lane import LiveLane

SHOWN_WAITERS = 100
TYPICAL_PROMPT = 512  # tokens; speeds are shown for this much context in each stream
CURVE_POINTS = 16


def status(driver: Driver) -> dict[str, Any]:
    fleet, queue, now = driver.fleet, driver.desk.queue, time.monotonic()
    queued = Counter(waiter.demand.route for waiter in queue)
    return {
        "ledger": {"kind": driver.ledger.kind, "connected": driver.ledger.connected},
        "hosts": fleet.hosts.status(),
        "lanes": [
            describe_lane(lane, fleet.routes, now) for lane in fleet.by_id.values() if lane.routes or lane.leases
        ],
        "routes": [_route(route, queued[name]) for name, route in fleet.routes.items() if name in fleet.names],
        "queued": len(queue),
        "queue": [_waiter(waiter, now) for waiter in heapq.nsmallest(SHOWN_WAITERS, queue, lambda w: w.order(now))],
    }


def findings(driver: Driver) -> list[Finding]:
    fleet, seen = driver.fleet, []
    for lane in fleet.lanes.values():
        engine = lane.server.engine.name if lane.server.identified else None
        speed, certain = lane.profile.solo_speed(0, time.monotonic())
        seen.append(
            Seen(lane.name, lane.settings, engine, lane.facts, speed if certain else None, _floors(lane, fleet.routes))
        )
    return find(fleet.hosts.with_links(fleet.config), seen, fleet.hosts.cards())


def describe_lane(lane: LiveLane, routes: Mapping[str, Route], now: float) -> dict[str, Any]:
    profile, sparsity, gpus = lane.profile, lane.sparsity, lane.placement.gpus
    floor = max(_floors(lane, routes).values(), default=0)
    alone = profile.curve.predict(1, min(TYPICAL_PROMPT, profile.curve.longest))
    prefill = profile.prefill_seconds(TYPICAL_PROMPT) if profile.declared_prefill or any(profile.prefills) else None
    slow = profile.solos and profile.solos[-1].step * floor > 1 and profile.steady_since
    return {
        "name": lane.name,
        "url": lane.settings.url,
        "state": lane.state,
        "detail": lane.detail if lane.routes else "removed from the config; its streams are finishing",
        "since": lane.since,
        "engine": lane.server.engine.name if lane.server.identified else None,
        "model": lane.model or None,
        "quantization": lane.quantization,
        "host": lane.placement.host,
        "gpus": None if gpus is None else sorted(gpus),
        "slots": lane.slots,
        "context": lane.listed_context,
        "context_pool": lane.context_pool,
        "loaded": lane.loaded,
        "writes": Api.CHAT not in lane.lacks,
        "neighbours": [other.name for other in lane.neighbours],
        "routes": [name for name in lane.routes if not name.startswith(OWN_ROUTE)],
        "floor": floor,
        "experts": sparsity and sparsity._asdict() | {"touched": sparsity.touched(lane.load(now).batch)},
        "speed": {
            "decode": 1 / alone[0] if alone else None,
            "prefill": TYPICAL_PROMPT / prefill if prefill else None,
            "samples": profile.count,
            "source": "measured" if profile.curve.batches else "declared" if alone else "unknown",
            "slow_since": time.time() - (now - slow) if slow else None,
        },
        "curve": _curve(lane),
        "joules_per_token": profile.joules_per_token,
        "streams": [_stream(lease, now) for lease in lane.leases],
    }


def _floors(lane: LiveLane, routes: Mapping[str, Route]) -> dict[str, float]:
    """Of the routes for which it is more than a fallback."""
    own = (routes[name] for name in lane.routes if not name.startswith(OWN_ROUTE))
    return {route.name: route.settings.floor for route in own if lane in route.members}


def _curve(lane: LiveLane) -> list[dict[str, Any]]:
    curve = lane.profile.curve
    last = min(max(curve.batches, default=0) + 2, lane.slots)
    points = []
    for batch in sorted({*range(1, last + 1, -(-last // CURVE_POINTS)), last}):
        if step := curve.predict(batch, batch * min(TYPICAL_PROMPT, curve.longest)):
            points.append({"streams": batch, "speed": 1 / step[0], "measured": curve.evidence(batch) >= KNOWN})
    return points


def _stream(lease: Lease, now: float) -> dict[str, Any]:
    elapsed = 0 if lease.first_at is None else lease.counted_at - lease.first_at
    return {
        "id": lease.request,
        "route": _public(lease.route),
        "key": lease.key or None,
        "floor": lease.floor,
        "tokens": round(lease.tokens_at(now)),
        "speed": (lease.tokens - 1) / elapsed if lease.watched and elapsed > 0.05 else None,
        "predicted_speed": 1 / lease.step if lease.step else None,
        "reserve": reserve(lease, lease.step, now) if lease.floor else None,
        "age": now - lease.admitted_at,
    }


def _route(route: Route, queued: int) -> dict[str, Any]:
    return {
        "name": route.name,
        "kind": route.settings.kind,
        "lanes": [lane.name for lane in route.lanes],
        "fallback": [lane.name for lane in route.fallback],
        "floor": route.settings.floor,
        "queued": queued,
    }


def _waiter(waiter: Waiter, now: float) -> dict[str, Any]:
    demand = waiter.demand
    return {
        "id": demand.id,
        "route": _public(demand.route),
        "key": demand.key or None,
        "priority": demand.priority.name.lower(),
        "floor": demand.floor,
        "waited": now - waiter.arrived,
        "cause": waiter.cause,
        "reasons": [{"lane": r.lane, "code": r.code, "message": r.message} for r in list(waiter.reasons.values())[:20]],
    }


def _public(route: str) -> str:
    return "(probe)" if route.startswith(OWN_ROUTE) else route
