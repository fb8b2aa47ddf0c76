"""The hard limits. They filter and never weigh: each either passes or gives its reason."""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.core.fleet.lane import Lane, Load, pool_need
from gateway.core.model import loading
from gateway.core.model.loading import Loading
from gateway.core.model.speed.curve import Step
from gateway.core.model.timeline import Phase
from gateway.core.policy.tuning import DOUBT, WIDE_DOUBT
from gateway.domain import GENERATING, OWN_ROUTE, Code, Demand, ModelTie, Reason, State, Way

ONLY_ELSEWHERE = "cannot honour all of this request"


class Room(NamedTuple):
    """What a phase that has room for a request predicts for it."""

    loading: Loading
    steps: dict[Lane, Step | None]  # with the request added: for its lane and each busy neighbour


def unable(lane: Lane, demand: Demand, floor: float, now: float, resuming: bool = False) -> Reason | None:
    """Why the lane cannot serve the request, however idle it is.

    Causes that waiting cannot cure come first, since they decide the error. A drained lane lets its answers finish, and
    so takes back one that is `resuming`.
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
        what = demand.api.path if demand.api in missing else " or ".join(sorted(missing))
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
    if (sparsity := lane.limits.sparsity) and sparsity.is_cap and (reason := _sparsity(lane, demand, 1, batch - 1, 0)):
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
    counts_under_lease = engine.counts_by_prefill and countable
    if engine.truncates and not counts_under_lease:
        return tokenizer.at_most(demand.prompt)
    estimate = int((tokenizer.estimate(demand.prompt) - demand.prompt.unsure) * demand.prompt.longest)
    doubt = WIDE_DOUBT if engine.counts or counts_under_lease else DOUBT
    return estimate if estimate > doubt * (lane.context_for(demand) or 0) else 0


def too_long(lane: Lane, context: int, count: str) -> str:
    message = f"maximum context length is {context} tokens, the prompt has {count}"
    if not (advice := lane.server.engine.to_raise_context):
        return message
    own_setting = ", and the lane's `context`" if lane.settings.context else ""
    return f"{message} (to raise it, set {advice}{own_setting})"


def room_in(phase: Phase, demand: Demand, floor: float, prompt: int, waiting: int) -> Room | Reason:
    """Whether an able lane could take the request in this phase, reserves apart. `waiting` is the queue's length."""
    lane, now = phase.timeline.lane, phase.timeline.now
    load, busy = phase.load(lane), phase.busy_lanes()
    reason = _room(lane, phase, demand, prompt) or _sparsity(lane, demand, load.batch, demand.choices, waiting)
    loads_first = reason or loading.plan(lane, demand, phase.leases, phase.timeline.victims, now)
    if isinstance(loads_first, Reason):
        in_the_way = {Code.EXCLUSIVE: lane.partners, Code.RESIDENCY: (lane, *lane.siblings)}
        return _with_blockers(loads_first, phase, demand, in_the_way.get(loads_first.code, (lane, *lane.mates)))
    # Hardware that will be empty can be probed then.
    if (busy or phase.is_present) and (reason := _doubt(lane, demand, prompt, floor, now)):
        return reason
    joined = load._replace(
        batch=load.batch + demand.choices,
        context=load.context + prompt * demand.choices,
        floor=max(load.floor, floor),
        decoding=load.decoding or demand.writes,
    )
    loads = {each: phase.load(each) for each in busy} | {lane: joined}
    steps = {each: phase.step(each, loads) for each in loads}
    if busy and (reason := _speed(lane, floor, loads, steps)):  # idle hardware is judged without margin, by `unable`
        return _with_blockers(reason, phase, demand, busy)
    return Room(loads_first, steps)


def _with_blockers(reason: Reason, phase: Phase, demand: Demand, in_the_way: Iterable[Lane]) -> Reason:
    """Adds what a reader would not expect to be in the way: a probe, outside work, or lesser work that runs on."""
    if phase.start:  # only the first phase's reason is told
        return reason
    probes, outside, runs_on, message = 0, 0, [], reason.message
    for lane in in_the_way:
        probes, outside = probes + phase.load(lane).probes, outside + (lane.outside.streams or 0)
        lesser = (
            lease for lease in phase.leases(lane) if lease.priority < demand.priority and lease.route != OWN_ROUTE
        )
        runs_on += [lease.state.why_not_resumed for lease in lesser if lease.state.way is Way.RUN_ON]
    if runs_on:
        message += f"; {len(runs_on)} of lower priority cannot be paused, as {runs_on[0]}"
    if outside:
        message += f"; {outside} did not come through the gateway"
    if probes:
        message += (
            "; one stream is the gateway's own probe"
            if probes == 1
            else f"; {probes} streams are the gateway's own probes"
        )
    return reason._replace(message=message)


def _over_allowance(lane: Lane) -> Reason:
    message = f"while Redis is away, this replica has {lane.condition.allowance} of its {lane.slots} slots"
    return Reason(Code.SLOTS, lane.name, message)


def _room(lane: Lane, phase: Phase, demand: Demand, prompt: int) -> Reason | None:
    load, breaker, pool = phase.load(lane), lane.breaker, lane.limits.context_pool
    if load.batch and lane.condition.allowed and load.batch + demand.choices > lane.condition.allowed:
        return Reason(Code.SLOTS, lane.name, f"{load.batch} of {lane.condition.allowed} slots are taken")
    batch, pool_taken = load.batch, load.pool
    for mate in lane.mates:
        batch, pool_taken = batch + phase.load(mate).batch, pool_taken + phase.load(mate).pool
    if batch and batch + demand.choices > lane.slots:
        return Reason(Code.SLOTS, lane.name, f"{batch} of {lane.slots} slots are taken")
    if lane.condition.allowance is not None and batch + min(demand.choices, lane.slots) > lane.condition.allowance:
        return _over_allowance(lane)
    if phase.timeline.now < breaker.busy_until and load.batch >= breaker.busy_with:
        return Reason(Code.SLOTS, lane.name, f"says that it is busy with {breaker.busy_with} streams")
    if phase.start and breaker.on_trial:  # its trial may hang, so no end of it is counted on
        return Reason(Code.SLOTS, lane.name, "is on trial")
    if lane.silence.asked:
        return Reason(Code.SLOTS, lane.name, "has gone silent, and is being asked whether it still answers")
    for partner in lane.partners:
        if phase.leases(partner):
            return Reason(Code.EXCLUSIVE, lane.name, f"its exclusive partner {partner.name} is running")
    if pool and batch:
        need = pool_need(prompt, demand.max_tokens, demand.choices, demand.set_aside)
        if pool_taken + need > pool:
            message = f"needs {need:.0f} tokens of context, and {pool_taken:.0f} of {pool} are taken"
            return Reason(Code.POOL, lane.name, message)
    return None


def _sparsity(lane: Lane, demand: Demand, running: int, joining: int, waiting: int) -> Reason | None:
    sparsity, batch = lane.limits.sparsity, running + joining
    if not (sparsity and running and sparsity.holds_back(demand)):
        return None
    most, basis = sparsity.limit(lane.profile.curve, wanted=min(running + max(waiting, joining), lane.slots))
    if batch <= most or (sparsity.yields_if_untimed(basis) and not any(each.state.watched for each in lane.leases)):
        return None
    message = f"{batch} streams would touch {sparsity.touched(batch):.0%} of the experts"
    if sparsity.is_cap:
        return Reason(Code.SPARSITY, lane.name, f"{message}, over {sparsity.max_touched:.0%}")
    return Reason(Code.SPARSITY, lane.name, f"{message}, and no batch of over {most} has been measured to pay")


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


def _speed(own: Lane, floor: float, loads: dict[Lane, Load], steps: dict[Lane, Step | None]) -> Reason | None:
    for lane, load in loads.items():
        step = steps[lane]
        if not load.floor or (step and step.planned * load.floor <= 1):
            continue
        where = "" if lane is own else f" on its neighbour {lane.name}"
        whose = "" if lane is own and load.floor == floor else " (another stream's)"
        if step is None:
            message = f"a floor of {load.floor:g}{whose}{where} needs a speed that is not measured yet"
            return Reason(Code.UNMEASURED, own.name, message)
        message = f"one more stream would leave {1 / step.planned:.1f} tok/s{where}, under a floor of {load.floor:g}"
        return Reason(Code.SPEED, own.name, message + whose)
    return None
