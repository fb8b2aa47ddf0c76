"""Conversations of low priority take turns at a cache that cannot hold them all.

In order of arrival, each would evict the one that is due next, and every turn would be read from its start. So those in
the cache keep it for a spell, and to come in from outside is an option that starts when there is room.
"""

from gateway.core.fleet.lane import Lane
from gateway.core.model.cache import Entry
from gateway.core.policy import tuning
from gateway.core.policy.options import Option
from gateway.domain import Code, Demand, Priority, Reason


def warm_since(lane: Lane, demand: Demand, now: float) -> float | None:
    """For a request that starts now: when its conversation's spell began, or None if it is not a turn of one."""
    if not is_turn(lane, demand):
        return None
    entry = lane.cache.look_up(demand).held.entry
    return entry.warm_since if entry and entry.warm_since is not None and _is_inside(lane, demand, now) else now


def is_turn(lane: Lane, demand: Demand) -> bool:
    """It extends an earlier whole prompt, or most of a turn. Sharing a document with another is not that."""
    match = lane.cache.look_up(demand).known
    if not match.entry:
        return False
    extends = match.entry.prompt.size[0] == match.length < demand.prompt.length and not demand.resume
    return extends or (match.is_most and match.entry.warm_since is not None)


def deferral(option: Option, lanes: tuple[Lane, ...], now: float) -> Reason | None:
    """Why the option is put off, if it is. `lanes` are all that it may use."""
    waiter, lane, prefill = option.newcomer.waiter, option.lane, option.newcomer.prefill
    demand = waiter.demand
    if demand.priority is not Priority.LOW or demand.start_within or demand.resume or _is_inside(lane, demand, now):
        return None
    until = demand.arrived + min(tuning.SPELL_PATIENCE * demand.max_wait, tuning.LONGEST_OUTSIDE)
    until = min(until, _room_at(lane, prefill.tokens, now))
    if not lane.leases:  # those inside do not keep it busy
        until = min(until, lane.idle_since + min(tuning.LONGEST_IDLE, prefill.whole_stall / 4))
    if until <= now or not any(is_turn(each, demand) for each in lanes):
        return None
    message = f"its cache is full of other conversations, for {until - now:.0f} s at most"
    return Reason(Code.CACHE, lane.name, message, until - now)


def _share(lane: Lane, tokens: int) -> float:
    """Of the lane's cache."""
    cache, engine = lane.cache, lane.server.engine
    if not cache.would_keep(tokens):
        return 0
    return min(max(tokens / cache.capacity if cache.capacity else 0, 0 if engine.keeps_prompts else 1 / lane.slots), 1)


def _inside(lane: Lane, now: float) -> list[Entry]:
    """The conversations that have the cache: people's, and then the latest to come in, as far as they fit."""
    latest_first = sorted(
        lane.cache.conversations(now), key=lambda each: (-each.prompt.priority, -(each.warm_since or 0))
    )
    inside: list[Entry] = []
    taken = 0.0
    for entry in latest_first:
        if (taken := taken + _share(lane, entry.prompt.room)) > tuning.MOST_GROWTH and inside:
            break
        inside.append(entry)
    return inside


def _is_inside(lane: Lane, demand: Demand, now: float) -> bool:
    match = lane.cache.look_up(demand).held
    if not (match.entry and match.is_most):
        return False
    return match.entry.warm_since is None or demand.resume is not None or match.entry in _inside(lane, now)


def _room_at(lane: Lane, tokens: int, now: float) -> float:
    """When enough spells are over for a conversation of this size to fit. People's are not waited for."""
    inside = _inside(lane, now)
    excess, when = _share(lane, tokens) + sum(_share(lane, each.prompt.room) for each in inside) - 1, now
    for entry in reversed(inside):
        if excess <= 0 or entry.prompt.priority > Priority.LOW:
            break
        excess, when = excess - _share(lane, entry.prompt.room), (entry.warm_since or 0) + tuning.SPELL
    return when
