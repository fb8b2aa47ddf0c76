"""The requests that the gateway makes up, to time a lane or to see whether it works. They hold no client's text."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Callable

import msgspec

from gateway.core.fleet.lane import Lane
from gateway.core.messages import Dropped, Failed, Finished
from gateway.core.model.loading import is_resident
from gateway.domain import GENERATING, NO_USAGE, SOUND, Api, Kind, Purpose, State, Usage
from gateway.engines.faults import Fault, ReadingReply, classify
from gateway.engines.watcher import Watcher
from gateway.protocols.chunks import holds_error
from gateway.protocols.completions.reader import ChoiceReader
from gateway.protocols.speech.requests import Speech, Transcription
from gateway.protocols.speech.sound import Sound
from gateway.protocols.stream import Stage
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")

WORDS = "river stone lamp garden window market winter bridge paper forest engine harbor letter mountain".split()  # noqa: SIM905
TASK = "Write a long story that uses these words, at least a thousand words of it."
TASK_TOKENS = 40  # with the template
SPEED_PROBE_PATIENCE, ENOUGH_EVENTS = 1.5, 12  # on a slow lane, a speed probe ends after so many seconds and events
SILENCE = {Purpose.SPEED_PROBE: 20, Purpose.CANARY: 30}  # seconds, on a lane whose model is loaded
ASK_AGAIN_AFTER, SHORT_WAIT = 1, 4  # seconds, for the repeats of a question to a lane that has hung
FIRST_LONG_WAIT = 10  # seconds, for the question that keeps its place
PROXY_GAVE_UP = (502, 504)
SMALL_REQUESTS: dict[Api, dict[str, object]] = {
    Api.COMPLETIONS: {"prompt": "river", "max_tokens": 16},
    Api.EMBEDDINGS: {"input": "river"},
    Api.RERANK: {"query": "river", "documents": ["stone"]},
    Api.SPEECH: {"input": "river", "voice": "alloy"},
}


async def probe(leases: list[HeldLease]) -> None:
    """Carries out a `Probe` command."""
    lane, watcher = leases[0].lane, leases[0].watcher
    try:
        wanted = all(await asyncio.gather(*(held.confirm() for held in leases)))
        if wanted and leases[0].demand.purpose is Purpose.SPEED_PROBE:
            await watcher.check()  # the model may have been unloaded since the last look
            wanted = lane.probeable
        if wanted:
            await asyncio.gather(*map(send, leases))
    finally:
        for held in leases:
            held.outcome = Dropped(sent=False)
            held.release()


async def send(held: HeldLease) -> None:
    """Sends a request of the size that the lease is for, and releases it."""
    lane, demand = held.lane, held.demand
    timeout = min(SILENCE.get(demand.purpose, math.inf) if lane.loaded else math.inf, lane.timeouts.first_token)
    held.sent()  # its prefill is timed from here
    try:
        if demand.api in SOUND:
            await _small_sound(lane, held.watcher, demand.api, timeout)
            held.outcome = Finished()
        elif fields := SMALL_REQUESTS.get(demand.api):
            await held.watcher.connection.json(f"/v1/{demand.api}", {"model": lane.model, **fields}, timeout)
            held.outcome = Finished()
        else:
            held.outcome = Finished(await _chat(held, timeout))
    except Fault as fault:
        log.debug("%s: a request of the gateway's own failed: %s", lane.name, fault.summary)
        held.outcome = Failed(fault.kind, fault.summary)
    finally:
        held.release()


async def ask_until_answered(lane: Lane, watcher: Watcher, api: Api) -> bool:
    """Carries out an `Ask`. False if the answer is no longer wanted.

    One question keeps its place in the engine's queue. It is repeated too, since a hang may have swallowed it.
    """
    silence, heard_at = lane.silence, lane.silence.heard_at
    watcher.check_soon()
    first = asyncio.create_task(_answers_in_turn(lane, watcher, api))
    try:
        while lane.silence is silence and silence.heard_at == heard_at and not lane.removed:
            if first.done():
                await asyncio.sleep(ASK_AGAIN_AFTER)
            else:
                await asyncio.wait([first], timeout=ASK_AGAIN_AFTER)
            if (first.done() and first.result()) or (silence.hung and await _answers(lane, watcher, api, SHORT_WAIT)):
                return True
    finally:
        first.cancel()
    return False


async def _answers_in_turn(lane: Lane, watcher: Watcher, api: Api) -> bool:
    """A swallowed question may hold the only slot, so it is withdrawn. Each next one waits longer, for a long queue."""
    wait, longest = FIRST_LONG_WAIT, lane.timeouts.first_token
    while not await _answers(lane, watcher, api, min(wait, longest)):
        if wait >= longest:
            return False
        wait *= 2
    return True


async def _answers(lane: Lane, watcher: Watcher, api: Api, timeout: float) -> bool:
    """A question has no lease, so it must never load a model: that could evict one that is answering."""
    if lane.server.state is not State.UP:  # it may be back with nothing loaded. Its coming up ends the silence.
        return False
    if not (lane.loaded and is_resident(lane, time.monotonic())):  # its server's pages must do
        return lane.server.report.responsive
    api = api if api in SMALL_REQUESTS or api in SOUND else Api.CHAT
    limit = {"max_tokens": 1} if api in GENERATING else {}
    fields = SMALL_REQUESTS.get(api) or {"messages": [{"role": "user", "content": WORDS[0]}]}
    try:
        if api in SOUND:
            await _small_sound(lane, watcher, api, timeout)
        else:
            await watcher.connection.fetch(api.path, {"model": lane.model, **fields, **limit}, timeout)
    except Fault as fault:
        return fault.kind is Kind.LOCAL or (bool(fault.status) and fault.status not in PROXY_GAVE_UP)
    return True


async def _small_sound(lane: Lane, watcher: Watcher, api: Api, timeout: float) -> None:
    """Has a word spoken, or a second of silence transcribed."""
    fields = msgspec.json.encode({"model": lane.model, **SMALL_REQUESTS.get(api, {})})
    request = Speech(fields) if api is Api.SPEECH else Transcription(fields, Sound.of_silence(1))
    body = request.for_lane(lane.model, stream=False)
    watcher.engine.adapt(body, request.api)
    reply = await watcher.connection.fetch(watcher.engine.path_of(request), request.payload(body), timeout)
    if holds_error(reply):
        raise classify(None, reply)


async def _chat(held: HeldLease, timeout: float) -> Usage:
    lane, demand, engine = held.lane, held.demand, held.watcher.engine
    # Different each time, so that no cache makes reading it look fast.
    dice = random.Random(f"{held.lease.id} {held.lease.admitted_at}")
    text = " ".join(dice.choices(WORDS, k=max(demand.prompt.fixed - TASK_TOKENS, 1))) + f". {TASK}"
    body = {"model": lane.model, "messages": [{"role": "user", "content": text}], "stream": True}
    body |= {"max_tokens": demand.max_tokens, "stream_options": {"include_usage": True}}
    body |= engine.steady_probe
    engine.ask_running_count(body)
    try:
        async with asyncio.timeout(timeout) as limit:

            def heard() -> None:
                limit.reschedule(time.monotonic() + min(timeout, lane.timeouts.idle))

            with ReadingReply():
                return await _stream(held, msgspec.json.encode(body), heard)
    except TimeoutError:
        raise Fault(Kind.TIMEOUT, "went silent on a request of the gateway's own") from None


async def _stream(held: HeldLease, body: bytes, heard: Callable[[], None]) -> Usage:
    reply = await held.watcher.connection.open(f"/v1/{Api.CHAT}", body)
    reader, usage, progress = ChoiceReader(choices=1), NO_USAGE, held.progress
    patience = SPEED_PROBE_PATIENCE if held.demand.purpose is Purpose.SPEED_PROBE else math.inf
    try:
        while chunk := await reply.read():
            events, count = 0, None
            for delta in reader.feed(chunk):
                usage = delta.usage or usage
                if delta.token:
                    events, count = events + 1, delta.count
            if events:
                heard()
                held.progressed(events, count)
            if progress.events >= ENOUGH_EVENTS and progress.last_at - progress.first_at > patience:
                return usage
    finally:
        await reply.close()
    if reader.stage is Stage.WRITING:
        raise Fault(Kind.ERROR, "ended a short request with no finish reason")
    return usage
