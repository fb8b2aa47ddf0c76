"""A paused request is sent again, perhaps exactly as its lane has it cached. That must not bring the engine down."""

from gateway.core.messages import Limitation
from gateway.core.model.prefill import SHORT_PROMPT
from gateway.domain import GENERATING
from gateway.relay.outgoing import Outgoing
from gateway.runtime.lease import HeldLease


async def make_safe(held: HeldLease, asked: Outgoing) -> None:
    """Turns the cache off for a repeat, in place. A request that cannot turn it off is not paused before its answer."""
    engine, api = held.watcher.engine, asked.request.api
    if api not in GENERATING or engine.survives_repeats(held.lane.model):
        return
    if engine.can_skip_cache(api):
        is_repeat = held.demand.resume or held.demand.prompt in engine.paused_prompts
        if is_repeat and not await are_survived(held):
            engine.skip_cache(asked.body)
    elif held.lease.state.prefill.uncached <= SHORT_PROMPT or not await are_survived(held):  # short: not worth a trial
        held.limited(Limitation.NO_STOP_IN_PREFILL)


def note_pause(held: HeldLease) -> None:
    """Another client may send the same prompt, and find it cached just as a resume would."""
    engine = held.watcher.engine
    if not engine.survives_repeats(held.lane.model):
        engine.paused_prompts.append(held.demand.prompt)


async def are_survived(held: HeldLease) -> bool:
    """Finds out, if it is not known yet."""
    engine, lane = held.watcher.engine, held.lane
    if not engine.survives_repeats(lane.model):
        await engine.try_repeats(lane.model, lane.timeouts.first_token)
        held.disturbed()
    return engine.survives_repeats(lane.model)
