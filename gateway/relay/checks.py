"""Whether a lane would go on with an answer. It is asked under the lease, since asking may load the model."""

import logging

from gateway.domain import Kind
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
    """Takes the fault of an attempt that was to go on with an answer. A lane that could not is not trusted again."""
    # Only the lane that began the answer is known to accept the rest of the request.
    refused = held.resumes_here and not held.progress.events and fault.kind in (Kind.REFUSED, Kind.UNSUPPORTED)
    if refused or isinstance(fault, BadJoin):
        held.watcher.engine.failed_resumes.add(_weights(held))
        log.warning("%s failed to resume an answer (%s), so its answers now run on", held.lane.name, fault.summary)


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
