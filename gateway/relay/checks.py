"""What only a lane can tell about a request. It is asked under the lease, since asking may load the model."""

import asyncio

from gateway.core.rules import needed_context
from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.protocols.fields import Body
from gateway.relay.continuation import Continuation
from gateway.runtime.lease import HeldLease


async def room_for_answer(held: HeldLease) -> int | None:
    """On an engine that would cut the prompt without a word: the tokens that it can write first. A Fault if none."""
    lane = held.lane
    if not held.watcher.engine.truncates:
        return None
    context = lane.context if lane.context and lane.loaded else await _context_once_loaded(held)
    if (tokens := needed_context(lane, held.demand)) >= context:
        raise Fault(Kind.CONTEXT, f"maximum context length is {context} tokens, the prompt has an estimated {tokens}")
    return context - min(held.lease.prompt_tokens, tokens)


async def _context_once_loaded(held: HeldLease) -> int:
    lane = held.lane
    await held.watcher.engine.load(lane.model, lane.timeouts.first_token)
    for pause in (0, 0.05, 0.2, 1):  # Ollama may list a model only a moment after saying that it has loaded it
        await asyncio.sleep(pause)
        await held.watcher.check()
        if lane.loaded and lane.context:  # a check that timed out has left what was known before the load
            break
    held.disturbed()
    if not lane.context:
        raise Fault(Kind.ERROR, "does not tell its context; set `context` for it")
    return lane.context


async def require_continuing(held: HeldLease, body: Body, continuation: Continuation) -> None:
    """Raises a Fault unless the lane is known to go on from the end of `body`."""
    if not continuation.last_words or held.lane.settings.continues:
        return
    try:
        able = await held.watcher.engine.continues(body, continuation.last_words, continuation.in_reasoning)
    except Fault as fault:
        if not fault.status:
            raise
        able = False
    if not able:
        raise Fault(Kind.UNSUPPORTED, "would start the answer again instead of continuing it")
