"""Turns a client's request into what admission sees of it, which holds no text."""

import time

from gateway.cluster.secret import PROMPT_SECRET
from gateway.core.fleet.route import Route
from gateway.core.model.tokens import measure, with_thinking
from gateway.domain import Demand, Feature, Prompt, Refusal, invalid
from gateway.engines.resuming import RESUMING, resumable_on
from gateway.protocols.fields import field
from gateway.protocols.request import NativeForm, Request
from gateway.protocols.text import Text
from gateway.relay.call import PRIORITIES, Call

_NEVER = dict.fromkeys(RESUMING, "`continuation` is never")


def demand_of(call: Call, request: Request, route: Route, final: bool = True, sized: bool = True) -> Demand:
    """The request's and the key's floor are for the answer that the client gets, which is the `final` one.

    Without `sized`, the prompt is left out, as for a step whose prompt is not written yet.
    """
    key = call.key
    prompt, needs = (prompt_of(request.text), frozenset(request.text.needs)) if sized else (Prompt(), frozenset())
    if Feature.TOOLS in needs and all(Feature.TOOLS in lane.limits.lacks for lane in route.all_lanes):
        needs -= {Feature.TOOLS}  # with no better lane, the engine's own behaviour stands
    floors = (call.floor, key.floor if key else None) if final else ()
    floor = next((floor for floor in floors if floor is not None), route.settings.floor)
    priority = PRIORITIES[route.settings.priority] if call.priority is None else call.priority
    targets = (call.start_within, key.start_within if key else None) if final else ()
    pausable = call.pausable and route.settings.pause == "auto"
    now = time.monotonic()
    return Demand(
        id=call.record.id,
        route=route.name,
        arrived=now,
        deadline=now + route.settings.max_wait,
        max_wait=route.settings.max_wait,
        start_within=next(filter(None, targets), route.settings.start_within),
        refuse_late=route.settings.late == "refuse",
        pausable=pausable,
        why_not_resumed=_NEVER if route.settings.continuation == "never" else resumable_on(request).why_not,
        restartable=pausable and not request.stream,
        uses_cache=field(request.body, "cache_prompt") is not False,
        api=request.api,
        prompt=prompt,
        max_tokens=request.max_tokens,
        context=request.native.context if request.native else None,
        on_ollamas_api=request.native is not None,
        choices=request.choices,
        batch=request.text.batch,
        needs=needs,
        floor=0 if request.max_tokens == 0 else floor,
        own_floor=final and call.floor is not None,
        priority=priority,
        only=_lanes_that_honour(request.native, route) if request.native and request.native.essential else None,
        key=call.key_name,
        max_streams=key.max_streams if key and call.limited else None,
    )


def _lanes_that_honour(native: NativeForm, route: Route) -> frozenset[str]:
    if names := frozenset(lane.kin for lane in route.all_lanes if lane.server.engine.name == native.engine):
        return names
    problem = f"`{native.essential}` needs a lane on {native.engine.title()}"
    if all(lane.server.report.identified for lane in route.all_lanes):
        raise invalid(f"{problem}, and `{route.name}` has none. The answer would differ without it.", native.essential)
    raise Refusal(503, "no_lane_available", f"{problem}, and none of `{route.name}` is up.", retry_after=2)


def prompt_of(text: Text) -> Prompt:
    prompt = measure(text.pieces, text.messages, text.media, PROMPT_SECRET.value, text.batch)
    if text.thinking_at or text.old_thinking:
        prompt = with_thinking(prompt, text.thinking, text.old_thinking)
    if not text.tokens:
        return prompt
    return prompt._replace(fixed=prompt.fixed + sum(text.tokens), longest=max(text.tokens) / sum(text.tokens))
