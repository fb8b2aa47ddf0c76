"""Whether a lane can be sent a request again: it must go on with the answer, and survive a repeat of the prompt.

A repeat is a prompt that is cached to its last token, which aborts some engines. A lane is asked about both under the
lease, since asking may load the model.
"""

import logging

from gateway.core.messages import Limitation
from gateway.core.model.prefill import SHORT_PROMPT
from gateway.domain import GENERATING, Kind
from gateway.engines.faults import Fault
from gateway.engines.resuming import why_not_resumed
from gateway.protocols.request import Request
from gateway.relay.continuation import BadJoin, Continuation
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")


def why_not_here(held: HeldLease, request: Request, in_reasoning: bool = False) -> str | None:
    """What is known, without asking the lane, to keep it from going on with this request's answer."""
    engine = held.watcher.engine
    if engine.failed_resumes and _weights(held) in engine.failed_resumes:
        return "has failed to resume an answer before"
    return why_not_resumed(request, engine.name, in_reasoning)


def learn_from(held: HeldLease, fault: Fault) -> None:
    """Stops resuming answers on the lane, if the fault of an attempt to go on with one shows that it cannot."""
    # Only the lane that began the answer is known to accept the rest of the request.
    refused = held.resumes_here and not held.progress.events and fault.kind in (Kind.REFUSED, Kind.UNSUPPORTED)
    if refused or isinstance(fault, BadJoin):
        held.watcher.engine.failed_resumes.add(_weights(held))
        log.warning("%s failed to resume an answer (%s), so it is not asked to again", held.lane.name, fault.summary)


def _weights(held: HeldLease) -> tuple[str, str]:
    lane = held.lane
    return (lane.facts.model, lane.facts.build) if lane.facts else (lane.model, "")


async def require_continuing(held: HeldLease, asked: Outgoing, continuation: Continuation) -> None:
    """Raises a Fault unless the lane is known to go on from the end of what it is asked."""
    if obstacle := why_not_here(held, asked.original, continuation.in_reasoning):
        raise Fault(Kind.UNSUPPORTED, obstacle)
    if not continuation.last_words or held.lane.settings.continues:
        return
    engine = held.watcher.engine
    try:
        if asked.request.is_native:
            able = await engine.continues_natively(asked.body, continuation.last_words)
        else:
            able = await engine.continues(asked.body, continuation.last_words, continuation.in_reasoning)
    except Fault as fault:
        if not fault.status:
            raise
        able = False
    if not able:
        raise Fault(Kind.UNSUPPORTED, "would start the answer again instead of continuing it")


# Repeats


async def make_repeat_safe(held: HeldLease, asked: Outgoing) -> None:
    """Turns the cache off for a repeat, in place. A request that cannot turn it off is not paused before its answer."""
    engine, api = held.watcher.engine, asked.request.api
    if api not in GENERATING or engine.survives_repeats(held.lane.model):
        return
    if engine.can_skip_cache(api):
        is_repeat = held.demand.resume or held.demand.prompt in engine.paused_prompts
        if is_repeat and not await survives_repeats(held):
            engine.skip_cache(asked.body, api)
    elif held.lease.state.prefill.uncached <= SHORT_PROMPT or not await survives_repeats(held):
        held.limited(Limitation.NO_STOP_IN_PREFILL)  # a short prefill is not worth a trial


def note_pause(held: HeldLease) -> None:
    """Remembers the prompt, since another client may send it and find it cached just as a resume would."""
    engine = held.watcher.engine
    if not engine.survives_repeats(held.lane.model):
        engine.paused_prompts.append(held.demand.prompt)


async def survives_repeats(held: HeldLease) -> bool:
    """Tries the lane with two short prompts, if the answer is not known yet."""
    engine, lane = held.watcher.engine, held.lane
    if not engine.survives_repeats(lane.model):
        await engine.try_repeats(lane.model, lane.timeouts.first_token)
        held.disturbed()
    return engine.survives_repeats(lane.model)
