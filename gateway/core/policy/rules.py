"""The five rules. They filter and never weigh: each either passes or gives its reason."""

from collections.abc import Container, Iterable
from typing import NamedTuple

from gateway.core.fleet.lane import Lane, Load, pool_need
from gateway.core.model import loading, prefill
from gateway.core.model.loading import READY, Loading
from gateway.core.model.prefill import Read
from gateway.core.model.reserves import DEFENCE_MARGIN, SPARE, first_reserve, reserve
from gateway.core.model.speed.curve import Step
from gateway.domain import GENERATING, Code, Demand, Lease, ModelTie, Priority, Reason, State

SHORT_PROMPT = 64  # tokens; read too quickly to matter, at any speed
DOUBT, WIDE_DOUBT = 1.1, 2  # contexts; a prompt that is estimated at more plainly cannot fit
ONLY_ELSEWHERE = "cannot honour all of this request"
SLOW_STEP = 0.15  # seconds; a slice takes about two of the engine's steps
LEAST_RETRY, LONGEST_RETRY = 0.005, 0.25  # seconds between looks at a growing reserve


class Offer(NamedTuple):
    """What a lane that passes the rules predicts for a request."""

    lane: Lane
    floor: float  # the one that it will protect: 0 when served below the floor
    read: Read
    ahead: float  # seconds of prefill and loading that the hardware has to finish first
    steps: dict[Lane, Step | None]  # with the request added: for this lane and each busy neighbour
    victims: tuple[Lease, ...] = ()  # it holds only once these have been paused
    price: float = 0  # of that and of any eviction, in seconds
    loading: Loading = READY

    @property
    def speed(self) -> float | None:
        step = self.steps[self.lane]
        return 1 / step.likely if step and step.likely else None

    @property
    def first_token_in(self) -> float:
        return self.ahead + (self.read.seconds or 0)


class Scene:
    """A lane's hardware as it is, or as it would be without some leases."""

    def __init__(self, lane: Lane, now: float, without: Container[Lease] = ()) -> None:
        self.now = now
        self._without = without
        self._loads: dict[Lane, Load] = {}
        self.busy_neighbours = [other for other in lane.neighbours if self.leases(other)]
        self.idle = not (self.leases(lane) or self.busy_neighbours)

    def leases(self, lane: Lane) -> list[Lease]:
        return [lease for lease in lane.leases if lease not in self._without] if self._without else lane.leases

    def load(self, lane: Lane) -> Load:
        if lane not in self._loads:
            self._loads[lane] = lane.load(self.now, self.leases(lane))
        return self._loads[lane]

    def step(self, lane: Lane, joined: dict[Lane, Load]) -> Step | None:
        """Busy neighbours take turns on the device, so their steps add. `joined` has loads that replace the real."""
        own = lane.step(joined.get(lane) or self.load(lane))
        if own is None:
            return None
        likely, planned = own
        for other in lane.neighbours:
            if other in joined or self.leases(other):
                if (theirs := other.step(joined.get(other) or self.load(other))) is None:
                    return None
                likely, planned = likely + theirs[0], planned + theirs[1]
        if likely == own[0]:
            return Step(*own)
        correction = lane.profile.correction
        return Step(max(likely * correction, own[0]), max(planned * correction, own[1]))


def unable(lane: Lane, demand: Demand, floor: float, now: float, resuming: bool = False) -> Reason | None:
    """Rule 1. Causes that waiting cannot cure come first, since they decide the error.

    A drained lane lets its answers finish, and so takes back one that is `resuming`.
    """
    name = lane.name
    if name in demand.failed:
        return demand.failed[name]
    if demand.only is not None and lane.kin not in demand.only:
        return Reason(Code.UNSUPPORTED, name, ONLY_ELSEWHERE)
    if demand.model and _has_another_model(lane, demand.model, demand):
        whose = "began the answer" if demand.continues else "makes this route's embeddings"
        message = f"is not known to have the model that {whose}; if it has, give both lanes the same `model`"
        return Reason(Code.UNSUPPORTED, name, message)
    if demand.continues and not (lane.may_continue and (demand.resume or demand.route in lane.member_of)):
        return Reason(Code.UNSUPPORTED, name, "cannot take over this conversation")
    if lane.limits.lacks and (missing := lane.limits.lacks & {demand.api, *demand.needs}):
        what = f"/v1/{demand.api}" if demand.api in missing else " or ".join(sorted(missing))
        return Reason(Code.UNSUPPORTED, name, f"does not serve {what}")
    if (context := lane.context_for(demand)) and (tokens := needed_context(lane, demand)) >= context:
        count = f"{tokens}" if name in demand.counted else f"an estimated {tokens}"
        return Reason(Code.CONTEXT, name, too_long(lane, context, count))
    if floor:
        speed, certain = lane.profile.solo_speed(lane.prompt_tokens(demand), now)
        lapsed = not lane.loaded and lane.profile.solos  # no probe can clear a measured verdict, so a request must
        if speed is not None and speed < floor and certain and not lapsed:
            return Reason(Code.TOO_SLOW, name, f"reaches {speed:.1f} tok/s alone, under the floor of {floor:g}")
    if lane.state is not State.UP and not (resuming and lane.state is State.DRAINED and lane.server.state is State.UP):
        return Reason(
            Code(lane.state), name, f"{lane.state} ({lane.condition.detail})" if lane.condition.detail else lane.state
        )
    if demand.choices > lane.slots and not demand.batch:
        return Reason(Code.UNSUPPORTED, name, f"has {lane.slots} slots for {demand.choices} choices")
    if now < lane.breaker.busy_until and not lane.breaker.busy_with:
        return Reason(Code.SLOTS, name, "says that it is busy", lane.breaker.busy_until - now)
    return _unable_for_choices(lane, demand, floor) if demand.choices > 1 else None


def _has_another_model(lane: Lane, tie: ModelTie, demand: Demand) -> bool:
    """A lane that has not told its model is out anyway, and is left to say why."""
    return lane.model_name not in (tie.name, "") and not (tie.or_any_member and demand.route in lane.member_of)


def _unable_for_choices(lane: Lane, demand: Demand, floor: float) -> Reason | None:
    """Several choices are a batch even on an idle lane, and no wait would make it smaller."""
    batch = min(demand.choices, lane.slots)
    if reason := _sparsity(lane, 1, batch - 1):
        return reason
    if 0 < (lane.condition.allowance or 0) < batch:  # it waits for Redis, and holds no lane meanwhile
        return _over_allowance(lane)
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
    """Tokens, or 0 for a prompt that gets the benefit of the doubt: a wide one if the lane will be asked to count."""
    if lane.name in demand.counted:
        return demand.counted[lane.name]
    engine, tokenizer = lane.server.engine, lane.profile.tokenizer
    countable = demand.on_ollamas_api or (demand.api in GENERATING and not demand.batch)
    counts_under_lease = engine.name == "ollama" and countable
    if engine.truncates and not counts_under_lease:
        return tokenizer.at_most(demand.prompt)
    estimate = int((tokenizer.estimate(demand.prompt) - demand.prompt.unsure) * demand.prompt.longest)
    doubt = WIDE_DOUBT if engine.counts or counts_under_lease else DOUBT
    return estimate if estimate > doubt * (lane.context_for(demand) or 0) else 0


def too_long(lane: Lane, context: int, count: str) -> str:
    """Ollama's default context is far under most models' own, so its users are told how to raise it."""
    message = f"maximum context length is {context} tokens, the prompt has {count}"
    if lane.server.engine.name != "ollama":
        return message
    own_setting = ", and the lane's `context`" if lane.settings.context else ""
    return f"{message} (to raise it, set OLLAMA_CONTEXT_LENGTH or `num_ctx` in a Modelfile or request{own_setting})"


def consider(lane: Lane, demand: Demand, floor: float, now: float, without: Container[Lease] = ()) -> Offer | Reason:
    """Rules 2 to 5, for a lane that is able."""
    scene = Scene(lane, now, without)
    load, prompt = scene.load(lane), lane.prompt_tokens(demand)
    if reason := _room(lane, scene, demand, prompt):
        return _with_probes(reason, scene, lane.partners if reason.code is Code.EXCLUSIVE else (lane, *lane.mates))
    if reason := _sparsity(lane, load.batch, demand.choices):
        return _with_probes(reason, scene, (lane,))
    if isinstance(loads_first := loading.plan(lane, demand, scene.leases, now), Reason):
        return loads_first
    # Hardware that pausing would empty can be probed then.
    if not (without and scene.idle) and (reason := _doubt(lane, demand, prompt, floor, now)):
        return reason
    joined = load._replace(
        batch=load.batch + demand.choices,
        context=load.context + prompt * demand.choices,
        floor=max(load.floor, floor),
        writing=load.writing or demand.writes,
    )
    loads = {lane: joined} | {other: scene.load(other) for other in scene.busy_neighbours}
    steps = {each: scene.step(each, loads) for each in loads}
    ahead = sum(each.stall for each in loads.values()) + lane.settling(now)
    read, price = prefill.plan_read(lane, demand, prompt, now), loads_first.eviction or 0
    offer = Offer(lane, floor, read, ahead + loads_first.seconds, steps, price=price, loading=loads_first)
    if scene.idle:
        return offer  # it is judged without margin, by rule 1
    reason = _speed(offer, loads) or _stall(offer, demand, scene, loads)
    return _with_probes(reason, scene, loads) if reason else offer


def _with_probes(reason: Reason, scene: Scene, in_the_way: Iterable[Lane]) -> Reason:
    """No client sent a probe, so an admin who is not told of it would look for a request that does not exist."""
    probes = 0
    for lane in in_the_way:
        probes += scene.load(lane).probes
    if not probes:
        return reason
    which = "one stream is the gateway's own probe" if probes == 1 else f"{probes} streams are the gateway's own probes"
    return reason._replace(message=f"{reason.message}; {which}")


def _over_allowance(lane: Lane) -> Reason:
    message = f"while Redis is away, this replica has {lane.condition.allowance} of its {lane.slots} slots"
    return Reason(Code.SLOTS, lane.name, message)


def _room(lane: Lane, scene: Scene, demand: Demand, prompt: int) -> Reason | None:
    load, breaker, pool = scene.load(lane), lane.breaker, lane.limits.context_pool
    if load.batch and lane.condition.allowed and load.batch + demand.choices > lane.condition.allowed:
        return Reason(Code.SLOTS, lane.name, f"{load.batch} of {lane.condition.allowed} slots are taken")
    batch, pool_taken = load.batch, load.pool
    for mate in lane.mates:
        batch, pool_taken = batch + scene.load(mate).batch, pool_taken + scene.load(mate).pool
    if batch and batch + demand.choices > lane.slots:
        return Reason(Code.SLOTS, lane.name, f"{batch} of {lane.slots} slots are taken")
    if lane.condition.allowance is not None and batch + min(demand.choices, lane.slots) > lane.condition.allowance:
        return _over_allowance(lane)
    if scene.now < breaker.busy_until and load.batch >= breaker.busy_with:
        return Reason(Code.SLOTS, lane.name, f"says that it is busy with {breaker.busy_with} streams")
    if lane.silence.asked:
        return Reason(Code.SLOTS, lane.name, "has gone silent, and is being asked whether it still answers")
    for partner in lane.partners:
        if scene.leases(partner):
            return Reason(Code.EXCLUSIVE, lane.name, f"its exclusive partner {partner.name} is running")
    if pool and batch:
        need = pool_need(prompt, demand.max_tokens, demand.choices, demand.set_aside)
        if pool_taken + need > pool:
            message = f"needs {need:.0f} tokens of context, and {pool_taken:.0f} of {pool} are taken"
            return Reason(Code.POOL, lane.name, message)
    return None


def _sparsity(lane: Lane, running: int, joining: int) -> Reason | None:
    sparsity = lane.limits.sparsity
    if not (sparsity and running) or running + joining <= sparsity.largest_batch:
        return None
    touched, limit = sparsity.touched(running + joining), sparsity.max_touched
    message = f"{running + joining} streams would touch {touched:.0%} of the experts, over {limit:.0%}"
    return Reason(Code.SPARSITY, lane.name, message)


def _doubt(lane: Lane, demand: Demand, prompt: int, floor: float, now: float) -> Reason | None:
    if floor and lane.probeable and _in_doubt(lane, prompt, floor, now):
        message = (
            "its speed is being measured" if lane.idle else "its speed is in doubt, and is measured once it is idle"
        )
        return Reason(Code.UNMEASURED, lane.name, message)
    if demand.choices > 1 and lane.idle and (_speed_of_choices(lane, demand) or floor) < floor:
        return Reason(Code.UNMEASURED, lane.name, f"its speed with {demand.choices} choices is being measured")
    return None


def _in_doubt(lane: Lane, prompt: int, floor: float, now: float) -> bool:
    """A probe is cheaper than a broken floor. Where none can be sent, the request is the trial."""
    if lane.profile.suspect or (lane.batch_to_probe > 1 and lane.idle):
        return True
    speed = lane.profile.solo_speed(prompt, now)[0]
    return lane.idle if speed is None else speed < floor


def _speed(offer: Offer, loads: dict[Lane, Load]) -> Reason | None:
    for lane, load in loads.items():
        if not load.floor:
            continue
        step, where = offer.steps[lane], "" if lane is offer.lane else f" on its neighbour {lane.name}"
        whose = "" if lane is offer.lane and load.floor == offer.floor else " (another stream's)"
        if step is None:
            message = f"a floor of {load.floor:g}{whose}{where} needs a speed that is not measured yet"
            return Reason(Code.UNMEASURED, offer.lane.name, message)
        if step.planned * load.floor > 1:
            left = f"{1 / step.planned:.1f} tok/s{where}"
            message = f"one more stream would leave {left}, under a floor of {load.floor:g}{whose}"
            return Reason(Code.SPEED, offer.lane.name, message)
    return None


def _stall(offer: Offer, demand: Demand, scene: Scene, loads: dict[Lane, Load]) -> Reason | None:
    name, read = offer.lane.name, offer.read
    if read.sliced and not (demand.floor or demand.start_within) and _is_slicing(scene, loads):
        # The engine would read both slices in one step, and take twice as long to stop.
        return Reason(Code.STALL, name, "another long prompt is being read in slices", LONGEST_RETRY)
    if read.sliced and demand.priority is Priority.LOW and _only_slow_streams(scene, offer.lane):
        return Reason(Code.STALL, name, "each slice would also wait for the slow steps of a stream", LONGEST_RETRY)
    for lane, load in loads.items():
        if not load.floor or (step := offer.steps[lane]) is None:
            continue
        if read.seconds is None and read.uncached > SHORT_PROMPT and lane is not offer.lane:
            return Reason(Code.UNMEASURED, name, f"its prefill could freeze {lane.name}, and is not measured yet")
        if reason := _freezes_a_stream(offer, demand, scene, lane, step.likely):
            return reason
    in_progress = sum(load.stall for load in loads.values())
    step = offer.steps[offer.lane]
    # An engine may finish this prompt first, and then freeze the new stream for those admitted before it.
    if (
        offer.floor
        and in_progress
        and step
        and first_reserve(demand, offer.floor, step.likely, scene.now) < in_progress
    ):
        return Reason(Code.STALL, name, f"{in_progress:.2f} s of prefill is in progress", LONGEST_RETRY)
    return None


def _is_slicing(scene: Scene, lanes: Iterable[Lane]) -> bool:
    return any(lease.sliced and lease.reading(scene.now) for lane in lanes for lease in scene.leases(lane))


def _only_slow_streams(scene: Scene, lane: Lane) -> bool:
    """As on a CPU, deep in a long context. A stream counts as slow until it has shown otherwise."""

    def is_slow(lease: Lease) -> bool:
        if lease.floor or not lease.watched:
            return False
        return lease.first_at is None or (lease.tokens - 1) * SLOW_STEP <= scene.now - lease.first_at

    return bool(leases := scene.leases(lane)) and all(map(is_slow, leases))


def _freezes_a_stream(offer: Offer, demand: Demand, scene: Scene, lane: Lane, step: float) -> Reason | None:
    now, read = scene.now, offer.read
    admitted = sum(scene.load(each).stall + each.settling(now) for each in (lane, *lane.neighbours))
    # A read that can be paused need not fit whole: it is stopped in time. Two steps make starting it worth while.
    own = min(read.stall, 2 * read.step + DEFENCE_MARGIN) if read.resumable else read.stall
    comes_back = demand.resume is not None and not demand.floor
    for lease in scene.leases(lane):
        if not lease.floor:
            continue
        is_guest = comes_back or demand.priority < lease.priority
        if (spare := reserve(lease, step, now)) >= own + admitted + SPARE * is_guest:
            continue
        frozen = own + admitted - lease.stall_left(now)  # its own read is not a freeze
        if spare < (needed := frozen + SPARE * is_guest):
            growth = max(1 / (lease.floor * step) - 1, 0.01)  # seconds of reserve per second, at least
            retry = min(max((needed - spare) / growth / 3, LEAST_RETRY), LONGEST_RETRY)
            message = f"prefill would freeze a stream on {lane.name} for {frozen:.2f} s; its reserve is {spare:.2f} s"
            message += f", and {SPARE:g} s must be kept for more urgent work" if is_guest else ""
            return Reason(Code.STALL, offer.lane.name, message, retry)
    return None


def mark_unobserved(lease: Lease, first_at: float) -> None:
    """Its tokens will not be seen, so they are credited from its predicted first one."""
    lease.watched = lease.pausable = False
    if lease.writes:
        lease.first_at = lease.counted_at = first_at
        lease.tokens = 1


def apply_stall(lane: Lane, newcomer: Lease, now: float) -> None:
    """Applies an admission, already among the lane's leases, to the streams whose progress is only credited."""
    for each in (lane, *lane.neighbours):
        if unobserved := [lease for lease in each.leases if not lease.watched and lease is not newcomer]:
            step = Scene(each, now).step(each, {})
            for lease in unobserved:
                lease.tokens = lease.tokens_at(now)
                lease.counted_at = max(lease.counted_at, now) + newcomer.stall
                lease.step = step.planned if step else 0


def refund_stall(lane: Lane, paused: Lease, now: float) -> None:
    """Takes back what `apply_stall` charged for the part of a read that a pause has stopped."""
    unread = max(paused.stall_left(now) - paused.read_step, 0)
    for each in (lane, *lane.neighbours) if unread else ():
        for lease in each.leases:
            if not lease.watched and lease.admitted_at < paused.admitted_at:
                lease.counted_at = max(lease.counted_at - unread, min(lease.counted_at, now))
