"""Keeps an engine from cutting a prompt unseen. It is asked under the lease, since asking may load the model."""

import math

from gateway.core.fleet.lane import Lane
from gateway.core.model.speed.sampler import was_cut
from gateway.core.policy.limits import too_long
from gateway.domain import Api, Feature, Kind
from gateway.engines.faults import Fault
from gateway.engines.fixed_context import FixedContextEngine
from gateway.engines.truncating import TruncatingEngine
from gateway.protocols.fields import any_set
from gateway.protocols.request import Prefix
from gateway.relay.bounding import tighter_bound
from gateway.relay.outgoing import Outgoing, outgoing
from gateway.runtime.lease import HeldLease

# Tokens that any context is taken to hold. Ollama's least default is 2,048, but a server may be set to less.
SMALLEST_CONTEXT = 256
ANSWER_SHARE = 1 / 8  # of the context; where the estimate leaves an answer less, the exact count is worth a call
UNCOUNTED_SHARE = 1 / 2  # the same, where the answer ends by the cautious estimate, and so a little early
CHAT_FORM_ERROR = 1.02  # Ollama may render another API's prompt a little longer than the same one as chat


async def room_for_answer(held: HeldLease, asked: Outgoing) -> int | None:
    """The tokens after which the gateway must end the answer, or its lane would start to forget the prompt.

    None if the lane ends it in time. Where the gateway will not see each token, `asked.body` is changed so that it
    does. A Fault if the prompt does not fit.
    """
    engine, request = held.watcher.engine, asked.request
    if engine.is_proxy:
        engine = engine.engine_behind(held.lane.model)
    if not engine.truncates:
        return None
    assert isinstance(engine, TruncatingEngine)
    if not _can_know_context(held.lane, engine):
        return None
    if not engine.refuses_long_prompt(request.path):
        room = await _room(held, engine, asked)
    elif held.demand.writes and not engine.end_at_context(asked.body, request.path):
        room = await _room_after_checked_prompt(held, engine, asked)
    else:
        return None
    # A limit that fits is left to the lane: Ollama 0.24 has hung for good after a hang-up on its last token.
    if not (room and held.demand.writes) or (asked.max_tokens and asked.max_tokens <= room):
        return None
    if reserved := engine.reserved_for_answer(asked.max_tokens, held.lane.context or room):
        if reserved > room:
            engine.set_limit(asked.body, request.path, room)
        return None
    hides_tokens = engine.buffers_tools and Feature.TOOLS in request.text.needs
    if asked.streamed and request.plain_stream and not hides_tokens:
        return room
    engine.set_limit(asked.body, request.path, room)
    return None


async def _room_after_checked_prompt(held: HeldLease, engine: TruncatingEngine, asked: Outgoing) -> int | None:
    """Handles a request whose lane will itself refuse a prompt that is too long, so that no estimate has to."""
    lane, demand = held.lane, held.demand
    at_most = demand.counted.get(lane.name) or lane.profile.tokenizer.at_most(demand.prompt)
    limit = math.inf if demand.max_tokens is None else demand.max_tokens
    if limit == 1:  # the first token comes with the prompt, and takes no room
        return None
    context = lane.context_asked(demand)
    context = engine.context_granted(lane.model, context) if context else await _context(held, engine)
    unmeasured = any_set(asked.body, ("context",))  # an earlier conversation, as token ids
    if lane.name not in demand.counted and (unmeasured or at_most + min(limit, UNCOUNTED_SHARE * context) >= context):
        tokens = await _exact_count(held, engine, asked)
        at_most = _take_count(held, tokens, context) if tokens else held.lease.prompt_tokens - demand.prompt.unsure
    return max(context - at_most, 1)


async def _room(held: HeldLease, engine: TruncatingEngine, asked: Outgoing) -> int | None:
    lane, demand = held.lane, held.demand
    at_most = demand.counted.get(lane.name) or lane.profile.tokenizer.at_most(demand.prompt)
    limit = math.inf if demand.max_tokens is None else demand.max_tokens
    if context := lane.context_asked(demand):
        context = engine.context_granted(lane.model, context)
        _require_fit(lane, at_most, context)
        return context - min(held.lease.prompt_tokens, at_most)
    if not (lane.context or lane.loaded) and at_most + limit < SMALLEST_CONTEXT:
        return None
    if isinstance(engine, FixedContextEngine):
        return await _room_in_fixed_context(held, engine, asked, at_most)
    context = await _context(held, engine)
    near_the_end = at_most + min(limit, ANSWER_SHARE * context) >= context
    unconfirmed = not lane.loaded and at_most >= SMALLEST_CONTEXT  # the context is only remembered or configured
    if (near_the_end or unconfirmed) and (tokens := await _exact_count(held, engine, asked)):
        if not lane.loaded:  # counting has loaded it
            context = await _context_once_loaded(held, engine)
        if asked.request.text.media and engine.reserves_for_images(lane.model):
            _require_fit(lane, lane.profile.tokenizer.estimate(demand.prompt), context)
        at_most = _take_count(held, tokens, context)
    else:
        _require_fit(lane, at_most, context)
    return context - min(held.lease.prompt_tokens, at_most)


async def _room_in_fixed_context(
    held: HeldLease, engine: FixedContextEngine, asked: Outgoing, at_most: int
) -> int | None:
    model = held.lane.model
    if not (held.lane.loaded or engine.context_seen(model)) and engine.tells_context(model):
        await _load(held, engine)  # it may get less than the lane's `context`
        if not _can_know_context(held.lane, engine):
            return None
    context = await _context(held, engine)
    if held.lane.name not in held.demand.counted:
        at_most = held.lane.profile.tokenizer.at_most_by_earlier_turn(held.demand.prompt) or at_most
    reserved = engine.reserved_for_answer(asked.max_tokens, context)
    answer = (asked.max_tokens or UNCOUNTED_SHARE * context) if engine.counts else 0  # a tokenizer is cheap to ask
    margin = max(reserved, answer, ANSWER_SHARE * context)  # even the cautious estimate can be a little low
    if at_most + margin >= context and (tokens := await tighter_bound(held, engine, asked, context)):
        _require_fit(held.lane, tokens, context)
        held.counted(at_most := tokens)
    _require_fit(held.lane, at_most, context)
    return context - at_most


def with_advice(held: HeldLease, fault: Fault) -> Fault:
    """Adds to an engine's refusal of a long prompt what its context is, and how to raise it."""
    context = held.lane.context_for(held.demand) or held.lane.listed_context
    if fault.kind is Kind.CONTEXT and held.watcher.engine.truncates and context:
        fault.summary = too_long(held.lane, context, "more")
    return fault


def _take_count(held: HeldLease, tokens: float, context: int) -> int:
    """Tells the scheduler the lane's own count of the prompt, and returns it. A Fault if it does not fit."""
    if tokens >= context:
        raise Fault(Kind.CONTEXT, too_long(held.lane, context, "more" if tokens == math.inf else str(tokens)))
    held.counted(int(tokens))
    return int(tokens)


def _require_fit(lane: Lane, at_most: int, context: int) -> None:
    if at_most >= context:
        raise Fault(Kind.CONTEXT, too_long(lane, context, f"an estimated {at_most}"))


def _can_know_context(lane: Lane, engine: TruncatingEngine) -> bool:
    return bool(lane.context) or engine.tells_context(lane.model)


async def _load(held: HeldLease, engine: TruncatingEngine) -> None:
    await engine.load(held.lane.model, held.lane.timeouts.first_token)
    await held.watcher.check()
    held.disturbed()


async def _context(held: HeldLease, engine: TruncatingEngine) -> int:
    lane = held.lane
    in_doubt = engine.runs_with_another_context(lane.model)
    return lane.context if lane.context and not in_doubt else await _context_once_loaded(held, engine)


async def _context_once_loaded(held: HeldLease, engine: TruncatingEngine) -> int:
    lane = held.lane
    await _load(held, engine)
    # A check that has timed out leaves the lane with what was known before the load.
    seen = engine.context_seen(lane.model)
    if not (context := min(filter(None, (seen or lane.context, lane.settings.context)), default=None)):
        raise Fault(Kind.ERROR, "does not tell its context; set `context` for it")
    return context


async def _exact_count(held: HeldLease, engine: TruncatingEngine, asked: Outgoing) -> float | None:
    """The prompt's tokens, or infinity if the lane refuses it as too long. None if the lane cannot be asked."""
    as_chat = asked.request.api in (Api.MESSAGES, Api.RESPONSES) and not asked.request.why_not_continued()
    if as_chat:
        asked = outgoing(asked.request.continuing(Prefix("", ""), None), held)
    request = asked.request
    try:
        tokens = await engine.count_by_reading(asked.body, request.api, request.path, held.lane.timeouts.first_token)
    except Fault as fault:
        if fault.kind is not Kind.CONTEXT:
            raise
        return math.inf
    if not tokens or was_cut(held.lane, held.lease.prompt_tokens - held.demand.prompt.unsure, tokens):
        return None
    return math.ceil(tokens * CHAT_FORM_ERROR) if as_chat else tokens
