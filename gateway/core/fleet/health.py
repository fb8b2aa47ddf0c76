"""What a failure means for its lane."""

from gateway.core.messages import Failed, Grant
from gateway.domain import SOUND, Api, Demand, Kind, OwnRoute, Priority, Prompt, Purpose

CANARY_PROMPT_TOKENS = 48
CANARY_EXTRA_TOKENS, LONGEST_CANARY = 16, 512  # tokens written: past the point of failure, and in all
# A lane that fails these may have no chat to be tried on.
CANARY_APIS = (Api.COMPLETIONS, Api.EMBEDDINGS, Api.RERANK, *SOUND)
LANES_OWN_FAULTS = (Kind.BROKEN, Kind.TIMEOUT, Kind.ERROR)  # the server's watcher deals with loading and refusals
CANARY_FAULTS = (*LANES_OWN_FAULTS, Kind.UNREACHABLE, Kind.LOADING, Kind.POOL)


def note_failure(grant: Grant, failure: Failed, now: float) -> Demand | None:
    """Returns a canary, if the lane has now failed often enough to be tried with one.

    Engines fail on some bad requests, so a lane rests only if it also fails a good one that goes as far.
    """
    lane = grant.lane
    if failure.kind is Kind.BUSY:
        lane.breaker.note_busy(len(lane.gateway_leases) - 1, now)
    elif failure.kind is Kind.POOL:
        lane.overflowed = bool(lane.context)
    elif failure.kind in LANES_OWN_FAULTS and lane.breaker.failed(failure.summary):
        return Demand(
            "probe",
            OwnRoute(lane.id),
            arrived=now,
            deadline=now + lane.timeouts.first_token,
            retry=True,  # so that a full queue does not turn it away
            purpose=Purpose.CANARY,
            api=grant.demand.api if grant.demand.api in CANARY_APIS else Api.CHAT,
            prompt=Prompt(fixed=CANARY_PROMPT_TOKENS),
            max_tokens=min(int(grant.progress.tokens) + CANARY_EXTRA_TOKENS, LONGEST_CANARY),
            priority=Priority.HIGH,
        )
    return None
