"""Has a lane prefill a long prompt a slice at a time, so that a pause takes effect within about a second.

Each slice is a longer prefix of the prompt's exact tokens. The request itself then finds nearly all of it cached.
A model that cannot rewind saves its state where a slice ends, so one is made to end at a fork that prompts share.
"""

import math
import time

from gateway.core.messages import Limitation
from gateway.core.model.cache import LEAST_MISS
from gateway.core.model.prefill import TILE
from gateway.core.model.reuse import tokens_before
from gateway.domain import Kind
from gateway.engines.faults import PAGE_IS_CLOSED, Fault
from gateway.relay import resuming
from gateway.relay.answer import Answer
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease

LANDMARK = 200  # bytes before a fork, by which it is found in the rendered prompt


async def prefill(held: HeldLease, asked: Outgoing, answer: Answer) -> None:
    """Prefills all but the end of the prompt. Where slices fail, the rest is left to the request itself."""
    try:
        tokens = await _tokens_to_slice(held, asked)
        if tokens and await _prefill_slices(held, asked, tokens, answer):
            return
    except Fault as fault:
        if not fault.status:
            raise
        if fault.status in PAGE_IS_CLOSED:
            held.watcher.engine.stop_slicing(held.lane.model)
    held.limited(Limitation.NO_SLICES)
    held.watcher.check_soon()  # its facts tell the scheduler whether to plan slices again


async def _tokens_to_slice(held: HeldLease, asked: Outgoing) -> list[int]:
    if held.slice_tokens and not await resuming.survives_repeats(held):
        held.limited(Limitation.NO_SLICES)
        if not held.may_need_checkpoint:
            return []
    if not held.watcher.engine.survives_repeats(held.lane.model) and held.lease.state.prefill.cached >= LEAST_MISS:
        return []  # such an engine is sent a prefix only with its cache off
    try:
        tokens = await held.watcher.engine.tokens_of(asked.body, asked.request.api)
    except Fault as fault:
        if fault.kind is Kind.TIMEOUT:  # a busy engine can be slow to answer
            return []
        raise
    return [] if held.lane.context and len(tokens) >= held.lane.context else tokens


async def _prefill_slices(held: HeldLease, asked: Outgoing, tokens: list[int], answer: Answer) -> bool:
    """Sends the slices. Returns False if one was not kept, since going on would prefill the prompt over and over."""
    engine, lane = held.watcher.engine, held.lane
    # A prefix shorter than what is cached would make the engine drop the rest. A resume knows its last slice.
    done = held.lease.state.prefill.cached if held.reuse.resumes else held.reuse.at_most
    first = True
    while end := _next_end(held, len(tokens), done, first):
        if end == held.checkpoint_at(len(tokens)):
            end = await _tokens_before_fork(held, asked, tokens) or end
        before, done, began = done, end, time.monotonic()
        afresh = first and (held.reuse.skips_cache or not engine.survives_repeats(lane.model))
        read = await engine.read_prefix(lane.model, tokens[:done], lane.timeouts.first_token, afresh)
        read = read or max(done - before, 1)
        held.sliced(done, len(tokens), read, time.monotonic() - began)
        if first:
            answer.found_cached(max(done - read, 0))
        else:
            kept = done - read >= before / 2
            engine.note_slice(lane.model, kept)
            if not kept:
                return False
        if not engine.survives_repeats(lane.model):  # a second prefix would need the cache, and so could abort it
            break
        first = False
    return True


async def _tokens_before_fork(held: HeldLease, asked: Outgoing, tokens: list[int]) -> int:
    """By the engine's own count, or 0. The estimate errs low, and every follower would read the difference."""
    offset = held.reuse.fork
    least, most = tokens_before(offset, (held.demand.prompt.length, len(tokens)))
    for piece in asked.request.text.pieces:
        if offset <= len(data := piece.encode(errors="replace")):
            landmark = data[max(offset - LANDMARK, 0) : offset].decode(errors="ignore").strip()
            head = await held.watcher.engine.tokens_up_to(asked.body, asked.request.api, landmark)
            count = len(head) - 1  # the last token may merge with what follows
            return count if least <= count <= min(most, len(tokens) - 1) and head[:count] == tokens[:count] else 0
        offset -= len(data)
    return 0


def _next_end(held: HeldLease, total: int, done: int, first: bool) -> int:
    """The length of the next slice's prefix, or 0 if the request itself is to read the rest."""
    end = 0
    if size := held.slice_tokens:
        end = min(math.ceil((done + size) / TILE), total // TILE - 1) * TILE  # a tile is left for the request
        end = end if end >= done + TILE else 0
    fork = held.checkpoint_at(total)  # which only the first may rewind to
    return fork if (first or fork > done) and 0 < fork <= (end or total) else end
