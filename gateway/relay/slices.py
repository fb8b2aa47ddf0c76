"""Has a lane prefill a long prompt a slice at a time, so that a pause takes effect within about a second.

Each slice is a longer prefix of the prompt's exact tokens. The request itself then finds nearly all of it cached.
"""

import math
import time

from gateway.core.messages import Limitation
from gateway.core.model.prefill import TILE
from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.relay import resuming
from gateway.relay.answer import Answer
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease

PATH_IS_CLOSED = (200, 401, 403, 404, 405, 501)  # as a proxy answers; a fault with 200 is a page that is not JSON


async def prefill(held: HeldLease, asked: Outgoing, answer: Answer) -> None:
    """Prefills all but the end of the prompt. Where slices fail, the rest is left to the request itself."""
    try:
        tokens = await _tokens_to_slice(held, asked)
        if tokens and await _prefill_slices(held, tokens, answer):
            return
    except Fault as fault:
        if not fault.status:
            raise
        if fault.status in PATH_IS_CLOSED:
            held.watcher.engine.stop_slicing(held.lane.model)
    held.limited(Limitation.NO_SLICES)
    held.watcher.check_soon()  # its facts tell the scheduler whether to plan slices again


async def _tokens_to_slice(held: HeldLease, asked: Outgoing) -> list[int]:
    if not await resuming.survives_repeats(held):
        return []
    try:
        tokens = await held.watcher.engine.tokens_of(asked.body, asked.request.api)
    except Fault as fault:
        if fault.kind is Kind.TIMEOUT:  # a busy engine can be slow to answer
            return []
        raise
    return [] if held.lane.context and len(tokens) >= held.lane.context else tokens


async def _prefill_slices(held: HeldLease, tokens: list[int], answer: Answer) -> bool:
    """Sends the slices. Returns False if one was not kept, since going on would prefill the prompt over and over."""
    engine, lane, lease = held.watcher.engine, held.lane, held.lease
    # A prefix shorter than what is cached would make the engine drop the rest.
    done = lease.prompt_tokens - lease.state.prefill.uncached
    if not held.demand.resume:  # that is an estimate, whereas a resume has the count of its last slice
        done = done * len(tokens) // max(lease.prompt_tokens, 1)
    first = True
    while size := held.slice_tokens:
        end = min(math.ceil((done + size) / TILE), len(tokens) // TILE - 1) * TILE  # a tile is left for the request
        if end < done + TILE:
            break
        before, done, began = done, end, time.monotonic()
        read = await engine.read_prefix(lane.model, tokens[:done], lane.timeouts.first_token) or size
        held.sliced(done, len(tokens), read, time.monotonic() - began)
        if first:
            answer.found_cached(max(done - read, 0))
        else:
            kept = done - read >= before / 2
            engine.note_slice(lane.model, kept)
            if not kept:
                return False
        first = False
    return True
