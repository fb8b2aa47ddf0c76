"""The most tokens that a prompt can be on a lane that would cut it, where the cautious estimate is too coarse."""

import math
from collections.abc import Iterator

from gateway.domain import Api, Feature
from gateway.engines.faults import Fault
from gateway.engines.fixed_context import FixedContextEngine
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease

TEXT_ERROR = 1.02  # a template may quote or space a prompt's text otherwise
TOOLS_PREAMBLE = 256  # tokens in which a template says how to call a tool
PART_MARGIN = 8  # tokens of the context that a part leaves free, for the engine's own marks and one token of answer


async def tighter_bound(held: HeldLease, engine: FixedContextEngine, asked: Outgoing, context: int) -> int | None:
    """By the lane's count of the whole prompt, of an earlier turn, or of the text. None if it gives none."""
    lane, demand, request = held.lane, held.demand, asked.request
    is_one_text = not (request.text.batch or request.text.tokens or request.text.cut_to_fit)
    if lane.name in demand.counted or demand.continues or not (demand.writes and is_one_text):
        return None
    try:
        if not request.text.media and (tokens := await engine.count(asked.body, request.api)):
            return tokens
        if (tokens := lane.profile.tokenizer.at_most_by_earlier_turn(demand.prompt)) and tokens < context:
            return tokens
        return await _by_text(held, engine, asked, context)
    except Fault as fault:
        # A proxy may hide the path. And what is wrong with a request is for its own API to say.
        if fault.may_pass:
            raise
        return None


async def _by_text(held: HeldLease, engine: FixedContextEngine, asked: Outgoing, context: int) -> int | None:
    """The template cannot be counted this way, so it gets an allowance."""
    text, prompt, tokens = asked.request.text, held.demand.prompt, 0
    # No token is shorter than a byte, so no part can itself be cut.
    for part in parts_of("\n".join(text.pieces), context - PART_MARGIN):
        if not (count := await engine.count_part(held.lane.model, part, held.lane.timeouts.first_token)):
            return None
        held.disturbed()
        if (tokens := tokens + count) >= context:
            break
    if asked.request.api is Api.COMPLETIONS:
        return tokens
    preamble = TOOLS_PREAMBLE if Feature.TOOLS in text.needs else 0
    return math.ceil(tokens * TEXT_ERROR) + prompt.fixed + prompt.old_thinking + preamble


def parts_of(text: str, most_bytes: int) -> Iterator[str]:
    """Splits between characters."""
    data, start = text.encode(errors="replace"), 0
    while start < len(data):
        part = data[start : start + max(most_bytes, 4)].decode(errors="ignore")  # without a last, split character
        yield part
        start += len(part.encode())
