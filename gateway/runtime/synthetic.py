"""The requests that the gateway makes up, to time a lane or to see whether it works. They hold no client's text."""

import asyncio
import random
import time
from collections.abc import Callable

import msgspec

from gateway.core.prompts import measure
from gateway.domain import Api, Demand, Kind, Priority, Usage
from gateway.engines.faults import Fault
from gateway.protocols.chunks import read_choices, read_object, read_usage
from gateway.protocols.sse import DONE, EventReader
from gateway.runtime.desk import Admission, Desk
from gateway.runtime.lane import LiveLane

WORDS = "river stone lamp garden window market winter bridge paper forest engine harbor letter mountain".split()  # noqa: SIM905
TASK = "Write a long story that uses these words, at least a thousand words of it."
ENOUGH_EVENTS = 12  # on a slow lane, an impatient request ends with this many


class Synthetic:
    def __init__(self, lane: LiveLane, prompt_tokens: int, max_tokens: int, priority: Priority) -> None:
        # Random, so that no cache makes reading it look fast.
        self._text = " ".join(random.choices(WORDS, k=max(prompt_tokens - 40, 1))) + f". {TASK}"
        prompt = measure([self._text], 1, 0, b"")._replace(prefixes=())
        self.demand = Demand("probe", lane.own_route, prompt=prompt, max_tokens=max_tokens, priority=priority)

    async def run(self, desk: Desk, admission: Admission, timeout: float, patience: float = float("inf")) -> None:
        """Releases the lease, and raises a Fault if the lane fails. It may stop after `patience` seconds of tokens."""
        lane, usage = admission.lane, Usage()
        admission.meter.trusted = True
        body = {"model": lane.model, "messages": [{"role": "user", "content": self._text}], "stream": True}
        body |= {"max_tokens": self.demand.max_tokens, "stream_options": {"include_usage": True}}
        body |= lane.server.engine.steady_probe
        lane.server.engine.ask_running_count(body)
        try:
            async with asyncio.timeout(timeout) as limit:

                def heard() -> None:
                    limit.reschedule(time.monotonic() + min(timeout, lane.timeouts.idle))

                usage = await _stream(desk, admission, msgspec.json.encode(body), patience, heard)
        except TimeoutError:
            raise Fault(Kind.TIMEOUT, "went silent on a request of the gateway's own") from None
        finally:
            desk.release(admission, usage)


async def _stream(desk: Desk, admission: Admission, body: bytes, patience: float, heard: Callable[[], None]) -> Usage:
    reply = await admission.lane.server.connection.open(f"/v1/{Api.CHAT}", body)
    reader, usage, finished, meter = EventReader(), Usage(), False, admission.meter
    try:
        while chunk := await reply.read():
            events, count = 0, None
            for name, data in reader.feed(chunk):
                if data != DONE:
                    fields = read_object(data, name)
                    choices = read_choices(fields)
                    counts = read_usage(fields.get("usage")) or read_usage(fields.get("timings"))
                    usage = counts or usage
                    finished = finished or any(choice.finish_reason for choice in choices)
                    if any(choice.has_token for choice in choices):
                        events, count = events + 1, counts.completion if counts else None
            if events:
                heard()
                desk.progress(admission, events, count, time.monotonic())
            if meter.events >= ENOUGH_EVENTS and meter.last_at - meter.first_at > patience:
                return usage
    finally:
        await reply.close()
    if not finished:
        raise Fault(Kind.ERROR, "ended a short request with no finish reason")
    return usage
