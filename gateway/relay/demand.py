"""Turns a client's request into what admission sees of it, which holds no text."""

import time
from collections.abc import Mapping
from typing import Any

from gateway.cluster.secret import PROMPT_SECRET
from gateway.config.models import Key, Terms
from gateway.core.fleet.route import Route
from gateway.core.model.tokens import measure, with_thinking
from gateway.domain import SOUND_TOKENS, Demand, Feature, Priority, Prompt, Refusal, invalid
from gateway.engines.resuming import RESUMING, resumable_on
from gateway.protocols.fields import field
from gateway.protocols.request import NativeForm, Request
from gateway.protocols.text import Text
from gateway.relay.call import PRIORITIES, Asker, Call

LINE_MAX_WAIT = 3600  # seconds. Nobody waits for a line of a job, and one that is refused is only sent again.
_NEVER = dict.fromkeys(RESUMING, "`continuation` is never")


def floor_of(route: Terms, key: Key | None) -> float:
    """The floor of a request that sets none."""
    return key.floor if key and key.floor is not None else route.floor


def start_within_of(route: Terms, key: Key | None) -> float | None:
    """The start target of a request that sets none."""
    return (key and key.start_within) or route.start_within


def priority_of(route: Terms, key: Key | None) -> Priority:
    """The priority of a request that sets none."""
    return PRIORITIES[(key and key.priority) or route.priority]


def may_pause(route: Terms, key: Key | None) -> bool:
    """Whether they let a request be preempted after its first token."""
    return route.pause == "auto" and not (key and key.pause == "never")


def first_demand(
    asker: Asker,
    route: Route,
    now: float,
    *,
    final: bool,
    may_restart: bool,
    why_not_resumed: Mapping[str, str],
    max_tokens: int | None,
    **content: Any,
) -> Demand:
    """Settles a request's terms: its own, else its key's, else its route's. `content` holds the other fields.

    Its own and its key's floor and start target are for the answer that the client gets, which is the `final` one.
    """
    terms, key = route.settings, asker.key
    floor, start_within, promised = (asker.floor, asker.start_within, key) if final else (None, None, None)
    if asker.run:  # nobody watches a line of a job, or any step of one
        floor = start_within = 0
    pausable = asker.pausable and may_pause(terms, key)
    max_wait = max(terms.max_wait, LINE_MAX_WAIT) if asker.run else terms.max_wait
    return Demand(
        route=route.name,
        arrived=now,
        deadline=now + max_wait,
        max_wait=max_wait,
        run=asker.run,
        start_within=start_within_of(terms, promised) if start_within is None else start_within or None,
        refuse_late=terms.late == "refuse",
        pausable=pausable,
        why_not_resumed=_NEVER if terms.continuation == "never" else why_not_resumed,
        restartable=pausable and may_restart,
        max_tokens=max_tokens,
        floor=0 if max_tokens == 0 else floor_of(terms, promised) if floor is None else floor,
        own_floor=floor is not None,
        priority=priority_of(terms, key) if asker.priority is None else asker.priority,
        key=asker.key_name,
        cache_group=asker.cache_group,
        max_streams=key.max_streams if key and asker.limited else None,
        **content,
    )


def demand_of(call: Call, request: Request, route: Route, final: bool = True, sized: bool = True) -> Demand:
    """A client's request's first demand. Without `sized` it has no prompt, as a step's may not be written yet."""
    prompt, needs = (prompt_of(request.text), frozenset(request.text.needs)) if sized else (Prompt(), frozenset())
    if Feature.TOOLS in needs and all(Feature.TOOLS in lane.limits.lacks for lane in route.all_lanes):
        needs -= {Feature.TOOLS}  # with no better lane, one that can make calls will do
    return first_demand(
        call,
        route,
        time.monotonic(),
        final=final,
        may_restart=not request.stream,
        why_not_resumed=resumable_on(request).why_not,
        max_tokens=request.max_tokens,
        id=call.record.id,
        user="" if call.run else call.record.user or "",  # a job's lines keep the order that it gave them
        uses_cache=field(request.body, "cache_prompt") is not False,
        api=request.api,
        prompt=prompt,
        context=request.native.context if request.native else None,
        on_ollamas_api=request.native is not None,
        choices=request.choices,
        batch=request.text.batch,
        needs=needs,
        only=_lanes_that_honour(request.native, route) if request.native and request.native.essential else None,
    )


def _lanes_that_honour(native: NativeForm, route: Route) -> frozenset[str]:
    if names := frozenset(lane.kin for lane in route.all_lanes if lane.server.engine.name == native.engine):
        return names
    problem = f"`{native.essential}` needs a lane on {native.engine.title()}"
    if all(lane.server.report.identified for lane in route.all_lanes):
        raise invalid(f"{problem}, and `{route.name}` has none. The answer would differ without it.", native.essential)
    raise Refusal(503, "no_lane_available", f"{problem}, and none of `{route.name}` is up.", retry_after=2)


def prompt_of(text: Text) -> Prompt:
    if text.sound_seconds:
        return Prompt(fixed=round(text.sound_seconds * SOUND_TOKENS), longest=0)
    prompt = measure(text.pieces, text.messages, text.media, PROMPT_SECRET.value, text.batch, text.starts)
    if text.thinking_at or text.old_thinking:
        prompt = with_thinking(prompt, text.thinking, text.old_thinking)
    if text.cut_to_fit:
        return prompt._replace(longest=0)
    if not text.tokens:
        return prompt
    return prompt._replace(fixed=prompt.fixed + sum(text.tokens), longest=max(text.tokens) / sum(text.tokens))
