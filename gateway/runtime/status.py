"""The driver's part of /admin/status."""

import heapq
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gateway.config.addresses import port_of
from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.fleet.route import Route
from gateway.core.model.loading import room_of
from gateway.core.model.reserves import reserve
from gateway.core.policy.order import Waiter
from gateway.domain import OWN_ROUTE, Api, Priority, Resume
from gateway.hardware import other_programs
from gateway.hardware.findings import Finding, Seen, find
from gateway.runtime.bottleneck import bottleneck
from gateway.runtime.driver import Driver

SHOWN_WAITERS = 100
TYPICAL_PROMPT = 512  # tokens; speeds are shown for this much context in each stream
CURVE_POINTS = 16
SHOWN_REASONS = 4000  # shared evenly among the waiters that are shown
REPORT_LAG = 1.5  # seconds by which the news of another replica's tokens can be late


def status(driver: Driver) -> dict[str, Any]:
    fleet, queue, now = driver.fleet, driver.scheduler.queue.waiters.values(), time.monotonic()
    queued = Counter(waiter.demand.route for waiter in queue)
    paused = Counter(waiter.demand.route for waiter in queue if waiter.demand.resume)
    shown = heapq.nsmallest(SHOWN_WAITERS, queue, lambda waiter: waiter.order)
    lanes = [lane for lane in fleet.by_id.values() if not lane.removed or lane.gateway_leases]
    return {
        "ledger": {"kind": driver.ledger.kind, "connected": driver.ledger.connected},
        "hosts": driver.hosts.status(lane.placement for lane in lanes),
        "lanes": [_lane(lane, driver, now) for lane in lanes],
        "routes": [_route(route, queued[name], paused[name]) for name, route in fleet.routes.items()],
        "queued": len(queue),
        "paused": paused.total(),
        "queue": [_waiter(waiter, fleet.by_id, SHOWN_REASONS // len(shown), now) for waiter in shown],
    }


def findings(driver: Driver) -> list[Finding]:
    fleet, seen = driver.fleet, []
    for lane in fleet.lanes.values():
        engine = lane.server.engine.name if lane.server.report.identified else None
        speed, certain = lane.profile.solo_speed(0, time.monotonic())
        outside, floors = lane.lead.outside, _floors(lane, fleet.routes)
        is_called_directly = bool(outside.streams) or outside.recurs(time.monotonic())
        called = is_called_directly if outside.streams is not None else None
        seen.append(Seen(lane.name, lane.settings, engine, lane.facts, speed if certain else None, floors, called))
    found = find(driver.hosts.with_links(fleet.config), seen, driver.hosts.cards(), driver.discovery.names.resolved)
    return sorted([*_other_programs(driver), *found], key=lambda finding: not finding.warning)


def _other_programs(driver: Driver) -> Iterator[Finding]:
    for host, readings in driver.hosts.readings().items():
        tenants = [
            other_programs.Tenant(lane.name, port_of(lane.settings.url), lane.placement.gpus, lane.loaded)
            for lane in driver.fleet.lanes.values()
            if lane.placement.host == host
        ]
        yield from other_programs.find(tenants, readings)


def _lane(lane: Lane, driver: Driver, now: float) -> dict[str, Any]:
    profile, sparsity, gpus = lane.profile, lane.limits.sparsity, lane.placement.gpus
    floor = max(_floors(lane, driver.fleet.routes).values(), default=0)
    heard_at = {lease: _heard_at(lease, driver, now) for lease in lane.gateway_leases}
    silent = lane.silence.since if lane.silence.asked else None
    context = min(TYPICAL_PROMPT, profile.curve.longest)
    alone = profile.curve.predict(1, context)
    prefill = profile.prefill_seconds(TYPICAL_PROMPT) if profile.declared_prefill or any(profile.prefills) else None
    slow = profile.solos and profile.solos[-1].step * floor > 1 and profile.steady_since
    return {
        "name": lane.name,
        "url": lane.settings.url,
        "pod": lane.spec.pod or None,
        "state": lane.state,
        "detail": _why_removed(lane) if lane.removed else lane.condition.detail,
        "since": _wall_time(lane.condition.since),
        "health": lane.health._asdict() | {"since": _wall_time(lane.health.since)},
        "drained_since": None if lane.drained_since is None else _wall_time(lane.drained_since),
        "silent_since": None if silent is None else _wall_time(silent),
        "engine": lane.server.engine.name if lane.server.report.identified else None,
        "model": lane.model or None,
        "quantization": lane.quantization,
        "host": lane.placement.host,
        "gpus": None if gpus is None else sorted(gpus),
        "slots": lane.slots,
        "context": lane.listed_context,
        "context_pool": lane.limits.context_pool,
        "loaded": lane.loaded,
        "loads": lane.server.residency.loads[lane.model],
        "load_seconds": lane.server.residency.measured_load(lane.model),
        "max_loaded": room_of(lane),
        "server_models": len(lane.server.report.models),
        "writes": Api.CHAT not in lane.limits.lacks,
        "neighbours": [other.name for other in lane.neighbours],
        "routes": list(lane.routes),
        "floor": floor,
        "limit": bottleneck(lane, floor, context)._asdict(),
        "experts": sparsity and sparsity._asdict() | {"touched": sparsity.touched(lane.load(now).batch)},
        "speed": {
            "decode": 1 / alone[0] if alone else None,
            "prefill": TYPICAL_PROMPT / prefill if prefill else None,
            "samples": profile.count,
            "source": "measured" if profile.curve.batches else "declared" if alone else "unknown",
            "slow_since": _wall_time(slow) if slow else None,
        },
        "curve": _curve(lane),
        "joules_per_token": profile.joules_per_token,
        "pause_price": lane.cache.loss,
        "cache": {"capacity": lane.cache.capacity},
        "streams": [_stream(lease, heard_at[lease], now) for lease in heard_at],
        "outside_streams": lane.lead.outside.streams,
        "paused": lane.paused_answers,
    }


def _why_removed(lane: Lane) -> str:
    return f"{'its address has gone' if lane.spec.pod else 'removed from the config'}; its streams are finishing"


def _floors(lane: Lane, routes: Mapping[str, Route]) -> dict[str, float]:
    """Of the routes for which it is more than a fallback."""
    own = (routes[name] for name in lane.routes)
    return {route.name: route.settings.floor for route in own if lane in route.members}


def _curve(lane: Lane) -> list[dict[str, Any]]:
    curve = lane.profile.curve
    last = min(max(curve.batches, default=0) + 2, lane.slots)
    points = []
    for batch in sorted({*range(1, last + 1, -(-last // CURVE_POINTS)), last}):
        if step := curve.predict(batch, batch * min(TYPICAL_PROMPT, curve.longest)):
            points.append({"streams": batch, "speed": 1 / step[0], "measured": curve.is_measured(batch)})
    return points


def _heard_at(lease: Lease, driver: Driver, now: float) -> float:
    """The moment up to which its tokens are known."""
    if lease in driver.scheduler.book.own:
        return now
    return now - REPORT_LAG if driver.ledger.connected else lease.state.counted_at


def _speed(lease: Lease, heard_at: float) -> float | None:
    """A floor is judged over the whole answer, pauses included. With none, the speed is that of this attempt."""
    began, tokens = lease.state.first_at, lease.state.tokens
    if lease.asked_floor and lease.answer_began is not None:
        began, tokens = lease.answer_began, lease.written_before + tokens
    # Time counts on once the next token is due, so that a stream that stands still is seen to slow down.
    until = max(lease.state.counted_at, heard_at - lease.state.step)
    elapsed = 0 if began is None else until - began
    return (tokens - 1) / elapsed if lease.state.watched and elapsed > 0.05 else None


def _stream(lease: Lease, heard_at: float, now: float) -> dict[str, Any]:
    return {
        "id": lease.request,
        "route": lease.route,
        "key": lease.key or None,
        "priority": Priority(lease.priority).name.lower(),
        "floor": lease.asked_floor,
        "defended": bool(lease.state.floor),
        "sliced": bool(lease.state.prefill.slice_tokens),
        "tokens": lease.written_before + round(lease.tokens_at(now)),
        "speed": _speed(lease, heard_at),
        "predicted_speed": 1 / lease.state.step if lease.state.step else None,
        "reserve": reserve(lease, lease.state.step, now) if lease.state.floor else None,
        "age": now - lease.admitted_at,
    }


def _route(route: Route, queued: int, paused: int) -> dict[str, Any]:
    return {
        "name": route.name,
        "kind": route.settings.kind,
        "lanes": [lane.name for lane in route.lanes],
        "fallback": [lane.name for lane in route.fallback],
        "floor": route.settings.floor,
        "start_within": route.settings.start_within,
        "queued": queued,
        "paused": paused,
    }


def _waiter(waiter: Waiter, lanes_by_id: Mapping[str, Lane], most_reasons: int, now: float) -> dict[str, Any]:
    demand, resume, reasons = waiter.demand, waiter.demand.resume, waiter.obstacles
    return {
        "id": demand.id,
        "route": demand.route if isinstance(demand.route, str) else OWN_ROUTE,
        "key": demand.key or None,
        "priority": demand.priority.name.lower(),
        "floor": demand.asked_floor,
        "start_within": demand.start_within,
        "late": waiter.late or now > waiter.start_by,
        "waited": resume.waited + now - resume.paused_at if resume else now - demand.arrived,
        "paused": resume and _pause(resume, lanes_by_id.get(resume.lane), now),
        "cause": waiter.cause,
        "reasons": [{"lane": r.lane, "code": r.code, "message": r.message} for r in reasons[:most_reasons]],
        "unlisted_reasons": max(len(reasons) - most_reasons, 0),
    }


def _pause(resume: Resume, lane: Lane | None, now: float) -> dict[str, Any]:
    return {
        "lane": lane and lane.name,
        "seconds": now - resume.paused_at,
        "tokens": resume.written,
        "cause": resume.cause,
        "for": resume.for_request or None,
    }


def _wall_time(moment: float) -> float:
    """The offset is rounded, so that one moment reads the same each time."""
    return moment + round(time.time() - time.monotonic(), 2)
