"""Which of a route's lanes are in the running, and which of those that pass the rules is best."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.core.model.prefill import cached_tokens
from gateway.core.policy.rules import Offer, unable
from gateway.domain import POOL_OUTPUT, Code, Demand, Priority, Prompt, Reason, Refusal, State

TYPICAL_REPLY = 256  # tokens
UNKNOWN_STEP = 0.02  # seconds per token and stream, for ordering busy lanes of which nothing is known
LARGE_ROUTE, ENOUGH_OFFERS = 32, 16  # past so many lanes, the best of so many offers will do
HOMES_PER_LANE = 16
RESTART = 12  # seconds for which waiters stay when their lane goes down: 10, and the time to notice its return
UNPROVEN_PENALTY = 1.1  # on a lane that spans boards, until it and its rivals are measured
OUT = (Code.DOWN, Code.RESTING, Code.DRAINED)
EQUALLY_FAST = 0.9
LONG_READ = 0.5  # seconds of prefill, for which all of a route's caches are looked at
CROWDING_PRICE = 3  # times a long read's seconds, on a lane whose conversations fill its context pool


class Tier(NamedTuple):
    """The lanes that a request may use now, and the floor that they must keep."""

    lanes: tuple[Lane, ...]
    floor: float
    resuming: bool = False  # its one lane is the last hope of an answer that was paused there
    known_able: Lane | None = None  # one that has just passed rule 1, which need not be asked again


def choose_tier(route: Route, demand: Demand, now: float, has_queued: bool = False) -> Tier | Refusal:
    """An empty tier means that a lane is loading, busy with others or perhaps restarting, and is worth waiting for."""
    reasons, after_trial = [], None
    for lanes in (route.lanes, route.fallback):
        for lane in lanes:
            if reason := unable(lane, demand, demand.floor, now):
                reasons.append(reason)
            elif lane.breaker.on_trial and lane.leases:  # it may hang again, so it is waited for only as the last hope
                after_trial = after_trial or Tier(lanes, demand.floor)
            else:
                return Tier(lanes, demand.floor, known_able=lane)
    if after_trial:
        return after_trial
    if demand.floor and not demand.own_floor and route.settings.below_floor == "serve":
        relaxed = {lane: unable(lane, demand, 0, now) for lane in route.all_lanes}
        speeds = {
            lane: lane.profile.solo_speed(lane.prompt_tokens(demand), now)[0] or 0
            for lane, reason in relaxed.items()
            if reason is None
        }
        if speeds:
            return Tier(tuple(lane for lane in speeds if speeds[lane] >= EQUALLY_FAST * max(speeds.values())), 0)
        reasons = [reason for reason in relaxed.values() if reason]
    restarting = {lane.name for lane in route.all_lanes if _may_be_back_soon(lane, demand, has_queued, now)}
    is_batch = demand.priority is Priority.LOW and not demand.synthetic
    if is_batch and now < demand.deadline and any(reason.code in OUT for reason in reasons):
        return Tier((), demand.floor)  # it outlasts a drain or a restart
    if any(r.code in (Code.LOADING, Code.SLOTS) or (r.code is Code.DOWN and r.lane in restarting) for r in reasons):
        return Tier((), demand.floor)
    return _refusal(demand, reasons)


def hopeless(route: Route, demand: Demand, now: float) -> Refusal | None:
    tier = choose_tier(route, demand, now)
    return tier if isinstance(tier, Refusal) else None


def any_able(route: Route | None, demand: Demand, now: float) -> Lane:
    """For work that needs no lease. Raises a Refusal if there is none."""
    tier = choose_tier(route, demand, now) if route else Tier((), 0)
    if isinstance(tier, Refusal):
        raise tier
    if able := [lane for lane in tier.lanes if not unable(lane, demand, 0, now)]:
        return max(able, key=lambda lane: lane.loaded)
    raise Refusal(503, "no_lane_available", f"The lanes of `{demand.route}` are loading.", retry_after=2)


def _may_be_back_soon(lane: Lane, demand: Demand, has_queued: bool, now: float) -> bool:
    """It went down under this request and may be restarting, or is silent and may be busy with a direct client."""
    if lane.server.state is State.DOWN:
        return has_queued and lane.condition.since > max(demand.arrived, now - RESTART)
    return lane.silence.hung and lane.server.report.responsive and not demand.synthetic


def _refusal(demand: Demand, reasons: list[Reason]) -> Refusal:
    codes, why = {reason.code for reason in reasons}, describe(reasons)
    if Code.FAILED in codes:
        return Refusal(502, "lane_failed", f"Every lane that could be tried failed. {why}")
    if codes.intersection(OUT) or not codes:
        return Refusal(503, "no_lane_available", f"No lane is available. {why}", retry_after=2)
    if Code.TOO_SLOW in codes:
        status = 400 if demand.own_floor else 503
        return Refusal(status, "floor_unreachable", f"No lane can reach {demand.floor:g} tok/s. {why}")
    if Code.CONTEXT in codes:
        return Refusal(400, "context_length_exceeded", f"The prompt fits no lane. {why}", param="messages")
    return Refusal(400, "invalid_request", f"No lane can serve this request. {why}")


def shortlist(route: Route, prompt: Prompt) -> Iterator[Lane]:
    """A large route's lanes, in the order to look at them until there are ENOUGH_OFFERS: the one that had this
    conversation, and then the rest in rotation."""
    home = next((route.homes[digest] for _, digest in reversed(prompt.prefixes) if digest in route.homes), None)
    if home:
        yield home
    for step in range(1, len(route.lanes) + 1):
        if (lane := route.lanes[(route.cursor + step) % len(route.lanes)]) is not home:
            yield lane


def note_choice(route: Route, prompt: Prompt, chosen: Lane, last_offered: Lane) -> None:
    route.cursor = route.members.get(last_offered, route.cursor)
    note_home(route, prompt, chosen)


def note_home(route: Route, prompt: Prompt, lane: Lane) -> None:
    if len(route.lanes) > LARGE_ROUTE and prompt.prefixes and lane in route.members:
        route.homes[prompt.prefixes[-1][1]] = lane
        if len(route.homes) > HOMES_PER_LANE * len(route.lanes):
            route.homes.popitem(last=False)


def describe(reasons: Iterable[Reason], most: int = 20) -> str:
    lines = [str(reason) for reason in reasons]
    more = f"; and {len(lines) - most} more" if len(lines) > most else ""
    return "; ".join(lines[:most]) + more + "." if lines else ""


def reply_length(max_tokens: int | None) -> int:
    return TYPICAL_REPLY if max_tokens is None else min(max_tokens, POOL_OUTPUT)


def finish(offer: Offer, demand: Demand) -> float:
    """Seconds until the request would end. An idle lane that is unmeasured comes first, so that it gets measured."""
    if step := offer.steps[offer.lane]:
        per_token = step.likely
    else:
        per_token = UNKNOWN_STEP * sum(len(lane.leases) for lane in offer.steps)
    return offer.first_token_in + reply_length(demand.max_tokens) * per_token


def crowding(lane: Lane, read_seconds: float, now: float) -> float:
    """The price, in seconds, of settling a conversation there. A short read settles nothing: it is cheap to repeat."""
    if read_seconds <= LONG_READ or not (pool := lane.limits.context_pool):
        return 0
    return CROWDING_PRICE * read_seconds * min(lane.conversations.tokens(now) / pool, 1)


def best(offers: list[Offer], demand: Demand, start_by: float, now: float) -> Offer:
    """Of those that start in time, if any does, the earliest finish. Pauses and crowding count as delay."""

    def rank(offer: Offer) -> tuple[bool, float, bool, int]:
        lane = offer.lane
        unproven = lane.placement.spans_boards and not all(each.lane.profile.count for each in offers)
        reading = offers[0].lane.profile.prefill_seconds(offer.read.uncached) or 0  # one speed, so lanes compare
        price = offer.price + crowding(lane, reading, now)
        seconds = (finish(offer, demand) + price) * (UNPROVEN_PENALTY if unproven else 1)
        if offer.loading.begins and not offer.steps[lane]:  # no model is loaded just to be measured
            seconds += max(finish(each, demand) - each.ahead for each in offers)
        return offer.first_token_in > start_by - now, seconds, unproven, len(lane.leases)

    return min(offers, key=rank) if len(offers) > 1 else offers[0]


def finish_after_waiting(lane: Lane, reason: Reason, demand: Demand, now: float) -> float:
    """A rough time to finish on a lane that is busy now."""
    prompt = lane.prompt_tokens(demand)
    reading = lane.profile.prefill_seconds(prompt - cached_tokens(lane, demand, prompt)) or 0
    return time_to_room(lane, reason, now) + reading + reply_length(demand.max_tokens) * likely_step(lane, now)


def likely_step(lane: Lane, now: float) -> float:
    """Seconds per token, under its present load."""
    load = lane.load(now)
    predicted = lane.profile.curve.predict(max(load.batch, 1), load.context)
    return predicted.likely if predicted else UNKNOWN_STEP * max(load.batch, 1)


def time_to_room(lane: Lane, reason: Reason, now: float) -> float:
    left = min((reply_length(lease.max_tokens) - lease.tokens_at(now) for lease in lane.leases), default=0)
    return lane.load(now).stall + (reason.retry_in or max(left, 16) * likely_step(lane, now))


def is_long_read(offer: Offer) -> bool:
    return (offer.read.seconds or 0) > LONG_READ
