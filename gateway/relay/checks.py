"""Whether a lane would go on with an answer. It is asked under the lease, since asking may load the model."""

from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.relay.continuation import Continuation
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease


async def require_continuing(held: HeldLease, asked: Outgoing, continuation: Continuation) -> None:
    """Raises a Fault unless the lane is known to go on from the end of what it is asked."""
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
