"""A request as one lane is to get it."""

import hmac
from typing import NamedTuple

from gateway.cluster.secret import PROMPT_SECRET
from gateway.engines.resuming import RESUMING
from gateway.protocols.cache_counts import ask_for_no_counts
from gateway.protocols.fields import Body, encode, field
from gateway.protocols.request import Request
from gateway.runtime.lease import HeldLease

# For the deadline of a reply that cannot be watched:
UNLIMITED_TOKENS = 8192  # what a request with no limit is given time for
UNMEASURED_SPEED = 10  # tokens a second
SLOWDOWN = 2  # how much slower than predicted the lane may be, as other streams join


class Outgoing(NamedTuple):
    request: Request
    body: Body
    streamed: bool
    max_tokens: int | None  # in `body`
    original: Request  # the client's, where `request` asks only for the rest of its answer
    withholds_counts: bool = False  # the lane's cache counts could tell the client of another cache group's prompts


def outgoing(request: Request, held: HeldLease) -> Outgoing:
    """Where it can, a lane streams even to a client that does not, so that its speed and its silence can be seen."""
    engine = held.watcher.engine
    original = request
    if request.rest_of:
        original, prefix = request.rest_of
        if original.api is not request.api:
            request = original.continuing(prefix, request.max_tokens, RESUMING[engine.name].conversion)
    request = request.for_engine(engine.name)
    streamed = request.stream or (request.plain_stream and engine.can_assemble(request.body, request.prefilled))
    body = request.for_lane(held.lane.model, streamed)
    if streamed and request.plain_stream:
        engine.ask_running_count(body)
    max_tokens = _limit_that_fits(request.max_tokens, held) if engine.limit_must_fit else request.max_tokens
    if max_tokens != request.max_tokens:
        body |= {name: max_tokens for name in request.limit_fields if name in body}
    if not request.is_native:
        engine.adapt(body, request.api)
    withholds_counts = False
    if group := held.demand.cache_group:
        engine.keep_apart(body, request.api, _salt(group, field(body, "cache_salt")))
        if withholds_counts := held.reuse.among_others or not engine.keeps_groups_apart(request.api):
            ask_for_no_counts(body)
    return Outgoing(request, body, streamed, max_tokens, original, withholds_counts)


def _salt(group: str, clients_own: object) -> str:
    """It names nobody, and is the same on every replica. A client's own salt can only divide its group's cache."""
    return hmac.digest(PROMPT_SECRET.value, encode(["cache salt", group, clients_own or None]), "sha256").hex()


def _limit_that_fits(max_tokens: int | None, held: HeldLease) -> int | None:
    lane, demand = held.lane, held.demand
    if not (max_tokens and lane.context):
        return max_tokens
    room = lane.context - (demand.counted.get(lane.name) or lane.profile.tokenizer.at_most(demand.prompt))
    # Media and thinking may take far less than is allowed for them. Where that guess alone would halve the room, the
    # limit stays and the engine judges.
    doubt = 0 if lane.name in demand.counted else demand.prompt.unsure + demand.prompt.old_thinking
    if room < doubt and max_tokens <= room + doubt:
        return max_tokens
    return room if 0 < room < max_tokens else max_tokens


def expected_decode_seconds(asked: Outgoing, held: HeldLease) -> float:
    tokens = UNLIMITED_TOKENS if asked.max_tokens is None else asked.max_tokens
    return SLOWDOWN * min(tokens, held.lane.context or tokens) / (held.predicted_speed or UNMEASURED_SPEED)


def expected_sound_seconds(asked: Outgoing, held: HeldLease) -> float:
    """A lane gets at least as long as the sound lasts, however quick it has been."""
    return SLOWDOWN * max(held.lease.state.prefill.whole_stall, asked.request.text.sound_seconds)
