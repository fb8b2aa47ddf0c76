"""Tells a lane that has hung from one that is busy with a long prefill or a tool call.

Silence alone proves nothing, so a lane whose work is overdue is asked a question: a request for one token. If that goes
unanswered too, the lane is out until it answers.
"""

import math
from collections.abc import Sequence
from enum import Enum, auto

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.lease import Lease
from gateway.core.messages import Grant
from gateway.domain import SOUND, Feature

LOOK_EVERY = 1  # seconds, while a lane has work of ours or owes an answer
ASK_AFTER, ANSWER_WITHIN = 4, 6  # seconds, each on top of the time allowed for prefill
OVERRUN = 1.5  # each of those two waits allows this many times the predicted prefill
SLOWEST_PREFILL = 20  # tokens a second, assumed for a size of prompt that has not been measured
SLOWEST_DECODE = 3  # times the predicted time to a token limit, after which a slot must have come free
SHORTEST_WAIT_IN_STEPS = 4  # a very slow lane is silent between any two tokens


class Verdict(Enum):
    ASK = auto()
    HUNG = auto()


def look(lane: Lane, grants: Sequence[Grant], now: float) -> Verdict | None:
    """Counts another LOOK_EVERY of silence, and returns any news. `grants` are this replica's on the lane."""
    silence = lane.silence
    tokens_at = [grant.progress.last_at for grant in grants]
    tokens_at += [lease.state.counted_at for lease in lane.leases if lease.state.watched]
    silence.note_life(max(tokens_at, default=0))
    if silence.hung:
        return None
    # Sound may take any time in silence, and a question would only queue behind it. Its own timeout bounds it.
    is_excused = _awaits_its_model(lane, grants) or any(grant.demand.api in SOUND for grant in grants)
    if lane.server.report.responsive and not silence.asked and is_excused:
        silence.seconds = 0  # or this time would count against the first request that has no such excuse
        return None
    if grants and not silence.seconds:
        silence.since = max(silence.heard_at, min(grant.lease.admitted_at for grant in grants))
    if grants or silence.asked:
        silence.seconds += LOOK_EVERY
    allowance = _allowance(lane)
    if silence.seconds <= ASK_AFTER + allowance or (lane.server.report.responsive and _has_excuse(lane, grants)):
        return None
    if not silence.asked:
        silence.asked = silence.seconds
        return Verdict.ASK
    # A server whose pages time out has left a question unanswered already.
    waited = silence.seconds - (silence.asked if lane.server.report.responsive else ASK_AFTER)
    silence.hung = waited >= ANSWER_WITHIN + allowance
    return Verdict.HUNG if silence.hung else None


def ask_before_reuse(lane: Lane) -> bool:
    """Whether to ask now that a client has given up, since the next request might fill the lane and excuse it again."""
    silence = lane.silence
    if silence.asked or silence.seconds <= ASK_AFTER or not lane.loaded:
        return False
    silence.asked = silence.seconds
    return True


def excuse_preempted(lane: Lane, lease: Lease, now: float) -> None:
    """Its prefill is no longer in the allowance, so the silence that it explained must stop counting too."""
    for silence in (each.silence for each in (lane, *lane.neighbours) if not each.silence.asked):
        explained = min(now - max(lease.admitted_at, silence.heard_at), OVERRUN * lease.state.prefill.whole_stall)
        silence.seconds = max(silence.seconds - explained, 0)


def _awaits_its_model(lane: Lane, grants: Sequence[Grant]) -> bool:
    """Whether its server has yet to report the model, with the context that a request is having it loaded with."""
    loading = (grant for grant in grants if grant.predicted_load is not None and not grant.progress.events)
    return not lane.loaded or any(not lane.is_loaded_with(grant.lease.context) for grant in loading)


def _allowance(lane: Lane) -> float:
    """Seconds for which its hardware may be silent over the prompts that it has, if none of them is cached."""
    seconds = SHORTEST_WAIT_IN_STEPS * max((lease.state.step for lease in lane.leases), default=0)
    for each in (lane, *lane.neighbours):
        paused_at, step_ends_by = each.stopped_prefill
        if step_ends_by > lane.silence.heard_at:
            seconds += step_ends_by - paused_at
        for lease in each.leases:
            if lease.state.first_at is None or lease.state.first_at > lane.silence.heard_at:
                predicted = each.profile.prefill_seconds(lease.prompt_tokens) or lease.state.prefill.whole_stall
                is_guess = not each.profile.knows_prefill(lease.prompt_tokens) and lane.server.report.responsive
                seconds += max(predicted, lease.prompt_tokens / SLOWEST_PREFILL * is_guess)
    return OVERRUN * seconds


def _has_excuse(lane: Lane, grants: Sequence[Grant]) -> bool:
    """Whether a sound lane might not answer: it is loading, or every slot may be another's or writing unseen."""
    if not lane.loaded or any(grant.predicted_load is not None and not grant.progress.events for grant in grants):
        return True
    if lane.lead.outside.streams and lane.lead.outside.is_full:  # so ours may wait in its own queue
        return True
    leases = [lease for each in (lane, *lane.mates) for lease in each.leases]
    if sum(lease.slots for lease in leases) < lane.slots:
        return False
    # A tool's parser may hold back all of one reply, but hardly the very first token of several at once.
    shown = (grant for grant in grants if grant.lease.state.watched and grant.lease.decodes)
    if any(Feature.TOOLS not in g.demand.needs or (len(leases) > 1 and not g.progress.events) for g in shown):
        return False
    limits = (lease.max_tokens * lease.state.step for lease in leases if lease.max_tokens and lease.state.step)
    return lane.silence.seconds < _allowance(lane) + SLOWEST_DECODE * min(limits, default=math.inf)
