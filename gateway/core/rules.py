"""The five rules. They filter and never weigh: each either passes or gives its reason."""

from typing import NamedTuple

from gateway.core.lane import Lane, Load, pool_need
from gateway.core.speed.curve import Step
from gateway.domain import FLOOR_TOKENS, OWN_ROUTE, Code, Demand, Lease, Reason, State

RESERVE_MARGIN = 1.03  # reserves are reckoned against a slightly higher floor, for jitter on the way to the client
SHORT_PROMPT = 64  # tokens; read too quickly to matter, at any speed
LEAST_RETRY, LONGEST_RETRY = 0.005, 0.25  # seconds between looks at a growing reserve


class Offer(NamedTuple):
    """What a lane that passes the rules predicts for a request."""

    lane: Lane
    floor: float  # the one that it will protect: 0 when served below the floor
    prompt_tokens: int
    uncached: int
    prefill: float | None  # seconds
    stall: float
    ahead: float  # seconds of prefill already admitted on this hardware
    steps: dict[Lane, Step | None]  # with the request added: for this lane and each busy neighbour

    @property
    def speed(self) -> float | None:
        step = self.steps[self.lane]
        return 1 / step.likely if step and step.likely else None


def unable(lane: Lane, demand: Demand, floor: float, now: float) -> Reason | None:
    """Rule 1. Causes that waiting cannot cure come first, since they decide the error."""
    name = lane.name
    if name in demand.failed:
        return demand.failed[name]
    if demand.only is not None and name not in demand.only:
        return Reason(Code.UNSUPPORTED, name, "cannot take over this conversation")
    if lane.limits.lacks and (missing := lane.limits.lacks & {demand.api, *demand.needs}):
        what = f"/v1/{demand.api}" if demand.api in missing else " or ".join(sorted(missing))
        return Reason(Code.UNSUPPORTED, name, f"does not serve {what}")
    if lane.context and (tokens := needed_context(lane, demand)) >= lane.context:
        count = f"{tokens}" if name in demand.counted else f"an estimated {tokens}"
        return Reason(Code.CONTEXT, name, f"maximum context length is {lane.context} tokens, the prompt has {count}")
    if floor:
        speed, certain = lane.profile.solo_speed(lane.prompt_tokens(demand), now)
        lapsed = not lane.loaded and lane.profile.solos  # no probe can clear a measured verdict, so a request must
        if speed is not None and speed < floor and certain and not lapsed:
            return Reason(Code.TOO_SLOW, name, f"reaches {speed:.1f} tok/s alone, under the floor of {floor:g}")
    if lane.state is not State.UP:
        return Reason(
            Code(lane.state), name, f"{lane.state} ({lane.condition.detail})" if lane.condition.detail else lane.state
        )
    if demand.choices > lane.slots and not demand.batch:
        return Reason(Code.UNSUPPORTED, name, f"has {lane.slots} slots for {demand.choices} choices")
    if now < lane.breaker.busy_until and not lane.breaker.busy_with:
        return Reason(Code.SLOTS, name, "says that it is busy", lane.breaker.busy_until - now)
    return _unable_for_choices(lane, demand, floor) if demand.choices > 1 else None


def _unable_for_choices(lane: Lane, demand: Demand, floor: float) -> Reason | None:
    """Several choices are a batch even on an idle lane, and no wait would make it smaller."""
    batch = min(demand.choices, lane.slots)
    if reason := _sparsity(lane, 1, batch - 1):
        return reason
    settled = lane.profile.curve.is_measured(batch) or not lane.probeable
    if settled and (speed := _speed_of_choices(lane, demand)) and speed < floor:
        message = f"reaches {speed:.1f} tok/s with {batch} choices, under the floor of {floor:g}"
        return Reason(Code.TOO_SLOW, lane.name, message)
    return None


def _speed_of_choices(lane: Lane, demand: Demand) -> float | None:
    batch = min(demand.choices, lane.slots)
    step = lane.profile.curve.predict(batch, batch * lane.prompt_tokens(demand))
    return 1 / step[0] if step else None


def needed_context(lane: Lane, demand: Demand) -> int:
    if lane.name in demand.counted:
        return demand.counted[lane.name]
    if lane.server.engine.truncates:
        return lane.profile.tokenizer.at_most(demand.prompt)
    # This lane refuses what is too long, so it gets the benefit of the doubt: a wide one if it will be asked to count.
    estimate = int(lane.profile.tokenizer.estimate(demand.prompt) * demand.prompt.longest)
    return estimate if estimate > (2 if lane.server.engine.counts else 1.1) * (lane.context or 0) else 0


def consider(lane: Lane, demand: Demand, floor: float, now: float) -> Offer | Reason:
    """Rules 2 to 5, for a lane that is able."""
    load, prompt = lane.load(now), lane.prompt_tokens(demand)
    if reason := _room(lane, load, demand, prompt, now) or _sparsity(lane, load.batch, demand.choices):
        return reason
    if floor and lane.probeable and _in_doubt(lane, prompt, floor, now):
        return Reason(
            Code.UNMEASURED,
            lane.name,
            "its speed is being measured" if lane.idle else "its speed is in doubt, and is measured once it is idle",
        )
    if demand.choices > 1 and lane.idle and (_speed_of_choices(lane, demand) or floor) < floor:
        return Reason(Code.UNMEASURED, lane.name, f"its speed with {demand.choices} choices is being measured")
    batch, context = load.batch + demand.choices, load.context + prompt * demand.choices
    writing = load.writing or demand.writes
    loads = {lane: Load(batch, context, load.pool, max(load.floor, floor), load.stall, writing)}
    for other in lane.neighbours:
        if other.leases:
            loads[other] = other.load(now)
    uncached = max(int(prompt * (1 - lane.cache.share_of(demand.prompt))), 1)
    prefill = lane.profile.prefill_seconds(uncached)
    steps = {each: shared_step(each, loads, now) for each in loads}
    stall, ahead = (prefill or 0) * lane.profile.stall_factor, sum(each.stall for each in loads.values())
    offer = Offer(lane, floor, prompt, uncached, prefill, stall, ahead, steps)
    if not load.batch and len(loads) == 1:
        return offer  # an idle lane is judged without margin, by rule 1
    return _speed(offer, loads) or _stall(offer, demand, loads, now) or offer


def _room(lane: Lane, load: Load, demand: Demand, prompt: int, now: float) -> Reason | None:
    if load.batch and load.batch + demand.choices > (slots := lane.condition.allowed or lane.slots):
        return Reason(Code.SLOTS, lane.name, f"{load.batch} of {slots} slots are taken")
    if now < lane.breaker.busy_until and load.batch >= lane.breaker.busy_with:
        return Reason(Code.SLOTS, lane.name, f"says that it is busy with {lane.breaker.busy_with} streams")
    for partner in lane.partners:
        if partner.leases:
            return Reason(Code.EXCLUSIVE, lane.name, f"its exclusive partner {partner.name} is running")
    if lane.limits.context_pool and load.batch:
        need = pool_need(prompt, demand.max_tokens, demand.choices, demand.set_aside)
        if load.pool + need > lane.limits.context_pool:
            message = f"needs {need:.0f} tokens of context, and {load.pool:.0f} of {lane.limits.context_pool} are taken"
            return Reason(Code.POOL, lane.name, message)
    return None


def _sparsity(lane: Lane, running: int, joining: int) -> Reason | None:
    if not (lane.limits.sparsity and running) or running + joining <= lane.limits.sparsity.largest_batch:
        return None
    touched, limit = lane.limits.sparsity.touched(running + joining), lane.limits.sparsity.max_touched
    message = f"{running + joining} streams would touch {touched:.0%} of the experts, over {limit:.0%}"
    return Reason(Code.SPARSITY, lane.name, message)


def _in_doubt(lane: Lane, prompt: int, floor: float, now: float) -> bool:
    """A probe is cheaper than a broken floor. Where none can be sent, the request is the trial."""
    if lane.profile.suspect or (lane.batch_to_probe > 1 and lane.idle):
        return True
    speed = lane.profile.solo_speed(prompt, now)[0]
    return lane.idle if speed is None else speed < floor


def shared_step(lane: Lane, loads: dict[Lane, Load], now: float) -> Step | None:
    """Busy neighbours take turns on the device, so their steps add."""
    own = lane.step(loads[lane])
    if own is None:
        return None
    likely, planned = own
    for other in lane.neighbours:
        if other.leases or other in loads:
            if (theirs := other.step(loads.get(other) or other.load(now))) is None:
                return None
            likely, planned = likely + theirs[0], planned + theirs[1]
    if likely == own[0]:
        return Step(*own)
    correction = lane.profile.correction
    return Step(max(likely * correction, own[0]), max(planned * correction, own[1]))


def _speed(offer: Offer, loads: dict[Lane, Load]) -> Reason | None:
    for lane, load in loads.items():
        if not load.floor:
            continue
        step, where = offer.steps[lane], "" if lane is offer.lane else f" on its neighbour {lane.name}"
        if step is None:
            message = f"a floor of {load.floor:g}{where} needs a speed that is not measured yet"
            return Reason(Code.UNMEASURED, offer.lane.name, message)
        if step.planned * load.floor > 1:
            message = (
                f"one more stream would leave {1 / step.planned:.1f} tok/s{where}, under a floor of {load.floor:g}"
            )
            return Reason(Code.SPEED, offer.lane.name, message)
    return None


def reserve(lease: Lease, step: float, now: float) -> float:
    """Seconds that a stream can stand still and keep its floor, even if it ends as early as a floor can apply."""
    pace = max(1 / (lease.floor * RESERVE_MARGIN), step)
    tokens, elapsed = (lease.tokens_at(now), now - lease.first_at) if lease.first_at is not None else (1, 0.0)
    to_come = max(min(lease.max_tokens or FLOOR_TOKENS, FLOOR_TOKENS) - tokens, 0)
    return (tokens - 1) * pace - max(elapsed, 0) + to_come * (pace - step)


def _stall(offer: Offer, demand: Demand, loads: dict[Lane, Load], now: float) -> Reason | None:
    name = offer.lane.name
    for lane, load in loads.items():
        if not load.floor or (step := offer.steps[lane]) is None:
            continue
        if offer.prefill is None and offer.uncached > SHORT_PROMPT and lane is not offer.lane:
            return Reason(Code.UNMEASURED, name, f"its prefill could freeze {lane.name}, and is not measured yet")
        admitted = load.stall + sum((loads.get(n) or n.load(now)).stall for n in lane.neighbours if n.leases)
        for lease in lane.leases:
            if not lease.floor:
                continue
            frozen = offer.stall + admitted - (lease.stall if lease.reading(now) else 0)
            if (spare := reserve(lease, step.likely, now)) < frozen:
                growth = max(1 / (lease.floor * step.likely) - 1, 0.01)  # seconds of reserve per second, at least
                retry = min(max((frozen - spare) / growth / 3, LEAST_RETRY), LONGEST_RETRY)
                message = (
                    f"prefill would freeze a stream on {lane.name} for {frozen:.2f} s; its reserve is {spare:.2f} s"
                )
                return Reason(Code.STALL, name, message, retry)
    if offer.floor and offer.ahead and (step := offer.steps[offer.lane]):
        # An engine may finish this prompt first, and then freeze the new stream for those admitted before it.
        newcomer = Lease("", "", now, floor=offer.floor, max_tokens=demand.max_tokens)
        if reserve(newcomer, step.likely, now) < offer.ahead:
            return Reason(Code.STALL, name, f"{offer.ahead:.2f} s of prefill is in progress", LONGEST_RETRY)
    return None


def lease_for(offer: Offer, demand: Demand, lease_id: str, now: float) -> Lease:
    step = offer.steps[offer.lane]
    return Lease(
        id=lease_id,
        lane=offer.lane.id,
        admitted_at=now,
        key=demand.key,
        route=demand.route if isinstance(demand.route, str) else OWN_ROUTE,
        floor=offer.floor,
        slots=demand.choices,
        prompt_tokens=offer.prompt_tokens,
        max_tokens=demand.max_tokens,
        uncached=offer.uncached,
        stall=offer.stall,
        step=step.planned if step else 0,
        request=demand.id,
        set_aside=demand.set_aside,
    )


def mark_unobserved(lease: Lease, first_at: float) -> None:
    """Its tokens will not be seen, so they are credited from its predicted first one."""
    lease.watched = False
    if lease.writes:
        lease.first_at = lease.counted_at = first_at
        lease.tokens = 1


def apply_stall(lane: Lane, newcomer: Lease, now: float) -> None:
    """Applies an admission, already among the lane's leases, to the streams whose progress is only credited."""
    for each in (lane, *lane.neighbours):
        unwatched = [lease for lease in each.leases if not lease.watched and lease is not newcomer]
        if unwatched:
            step = shared_step(each, {each: each.load(now)}, now)
            for lease in unwatched:
                lease.tokens = lease.tokens_at(now)
                lease.counted_at = max(lease.counted_at, now) + newcomer.stall
                lease.step = step.planned if step else 0
