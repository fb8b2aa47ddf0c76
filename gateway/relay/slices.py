"""Has a lane read a long prompt a slice at a time, so that a pause takes effect within about a second.

Each slice is a longer prefix of the prompt's exact tokens. The request itself then finds nearly all of it cached.
"""

import time

from gateway.engines.faults import Fault
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease


async def read_ahead(held: HeldLease, asked: Outgoing) -> None:
    try:
        await _read_slices(held, asked)
    except Fault as fault:
        # If the lane refuses a slice, its answer to the request itself is the one that counts.
        if not fault.status:
            raise


async def _read_slices(held: HeldLease, asked: Outgoing) -> None:
    engine, lane, lease = held.watcher.engine, held.lane, held.lease
    tokens = await engine.tokens_of(asked.body, asked.request.api)
    if not tokens or (lane.context and len(tokens) >= lane.context):
        return
    # A prefix shorter than what is cached would make the engine drop the rest.
    done = len(tokens) * (lease.prompt_tokens - lease.uncached) // max(lease.prompt_tokens, 1)
    while (size := held.slice_tokens) and done + size < len(tokens):
        done, began = done + size, time.monotonic()
        read = await engine.read_prefix(lane.model, tokens[:done], lane.timeouts.first_token)
        held.sliced(done, len(tokens), read or size, time.monotonic() - began)
