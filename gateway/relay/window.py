"""Keeps an engine from cutting a prompt unseen. It is asked under the lease, since asking may load the model."""

import math

from gateway.core.lane import Lane
from gateway.core.rules import too_long
from gateway.core.speed.sampler import was_cut
from gateway.domain import Api, Kind
from gateway.engines.faults import Fault
from gateway.protocols.request import Prefix
from gateway.relay.outgoing import Outgoing, outgoing
from gateway.runtime.lease import HeldLease

# Tokens that any context is taken to hold. Ollama's least default is 2,048, but a server may be set to less.
SMALLEST_CONTEXT = 256
ANSWER_SHARE = 1 / 8  # of the context; where the estimate leaves an answer less, the exact count is worth a call
CHAT_FORM_ERROR = 1.02  # Ollama may render another API's prompt a little longer than the same one as chat


async def room_for_answer(held: HeldLease, asked: Outgoing) -> int | None:
    """The tokens after which the gateway must end the answer, or its lane would start to forget the prompt.

    None if the lane ends it in time by itself. A Fault if the prompt does not fit.
    """
    engine = held.watcher.engine
    if not engine.truncates or engine.refuses_long_prompt(asked.request.path):
        return None
    room = await _room(held, asked)
    # A limit that fits is left to the lane: Ollama 0.24 has hung for good after a hang-up on its last token.
    return None if room and asked.max_tokens and asked.max_tokens <= room else room


async def _room(held: HeldLease, asked: Outgoing) -> int | None:
    lane, demand = held.lane, held.demand
    at_most = demand.counted.get(lane.name) or lane.profile.tokenizer.at_most(demand.prompt)
    limit = math.inf if demand.max_tokens is None else demand.max_tokens
    if context := lane.context_asked(demand):
        _require_fit(lane, at_most, context)
        return context - min(held.lease.prompt_tokens, at_most)
    if not (lane.context or lane.loaded) and at_most + limit < SMALLEST_CONTEXT:
        return None
    context = await _context(held)
    near_the_end = at_most + min(limit, ANSWER_SHARE * context) >= context
    unconfirmed = not lane.loaded and at_most >= SMALLEST_CONTEXT  # the context is only remembered or configured
    if (near_the_end or unconfirmed) and (tokens := await _exact_count(held, asked)):
        if not lane.loaded:  # counting has loaded it
            context = await _context_once_loaded(held)
        if tokens >= context:
            raise Fault(Kind.CONTEXT, too_long(lane, context, "more" if tokens == math.inf else str(tokens)))
        held.counted(int(tokens))
    else:
        _require_fit(lane, at_most, context)
    return context - min(held.lease.prompt_tokens, at_most)


def with_advice(held: HeldLease, fault: Fault) -> Fault:
    """An engine's own refusal of a long prompt may not say what its context is, or how to raise it."""
    context = held.lane.context_for(held.demand) or held.lane.listed_context
    if fault.kind is Kind.CONTEXT and held.watcher.engine.truncates and context:
        fault.summary = too_long(held.lane, context, "more")
    return fault


def _require_fit(lane: Lane, at_most: int, context: int) -> None:
    if at_most >= context:
        raise Fault(Kind.CONTEXT, too_long(lane, context, f"an estimated {at_most}"))


async def _context(held: HeldLease) -> int:
    lane, engine = held.lane, held.watcher.engine
    in_doubt = engine.runs_with_another_context(lane.model)
    return lane.context if lane.context and not in_doubt else await _context_once_loaded(held)


async def _context_once_loaded(held: HeldLease) -> int:
    lane, engine = held.lane, held.watcher.engine
    await engine.load(lane.model, lane.timeouts.first_token)
    await held.watcher.check()
    held.disturbed()
    # A check that has timed out leaves the lane with what was known before the load.
    seen = engine.context_seen(lane.model)
    if not (context := min(filter(None, (seen or lane.context, lane.settings.context)), default=None)):
        raise Fault(Kind.ERROR, "does not tell its context; set `context` for it")
    return context


async def _exact_count(held: HeldLease, asked: Outgoing) -> float | None:
    """The prompt's tokens, or infinity if the lane refuses it as too long. None if the lane cannot be asked."""
    engine = held.watcher.engine
    as_chat = asked.request.api in (Api.MESSAGES, Api.RESPONSES) and not asked.request.why_not_continued()
    if as_chat:
        asked = outgoing(asked.request.continuing(Prefix("", ""), None), held)
    try:
        tokens = await engine.read_prompt(asked.body, asked.request.api, held.lane.timeouts.first_token)
    except Fault as fault:
        if fault.kind is not Kind.CONTEXT:
            raise
        return math.inf
    if not tokens or was_cut(held.lane, held.lease.prompt_tokens, tokens):
        return None
    return math.ceil(tokens * CHAT_FORM_ERROR) if as_chat else tokens
