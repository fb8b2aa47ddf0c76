"""One request on one lane: forward it, and relay what comes back."""

import asyncio
import logging
import time
import traceback
from contextlib import suppress

from gateway.core.rules import needed_context
from gateway.domain import NO_USAGE, Api, Feature, Kind, Refusal, Usage
from gateway.engines.connection import Reply
from gateway.engines.faults import Fault
from gateway.engines.openai import Body
from gateway.protocols.adapter import Adapter, encode
from gateway.protocols.chat import Chat
from gateway.protocols.sse import EventReader
from gateway.relay.alarm import Alarm
from gateway.relay.call import Outlet
from gateway.relay.offload import off_loop_if_large
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")

AFTER_FINISH = 2  # seconds that a lane gets for its usage and its last byte


class Attempt:
    def __init__(self, held: HeldLease, adapter: Adapter, outlet: Outlet) -> None:
        self._held = held
        self._lane = held.lane
        self._adapter = adapter
        self._outlet = outlet
        self._idle = self._lane.timeouts.idle
        self.sent = False  # the lane was asked to write
        self._room: int | None = None  # tokens after which the lane would start to forget the prompt

    async def run(self, headers: dict[str, str]) -> bytes:
        """Returns the last bytes for the client, or raises a Fault. Either way the lane's socket has been let go."""
        adapter, lane = self._adapter, self._lane
        if isinstance(adapter, Chat) and adapter.uncounted:
            with suppress(Fault):
                adapter.recount(await self._held.watcher.engine.count_text(lane.model, adapter.uncounted) or 0)
            if end := adapter.end_if_spent(self._held.lease.prompt_tokens):
                return end
        body, self.sent = self._prepare(), True
        try:
            return await self._forward(body, headers)
        except (AttributeError, LookupError, TypeError, ValueError, Refusal) as error:
            if isinstance(error, Refusal) and error.code != "invalid_request":
                raise
            # The place is logged in case the mistake is the gateway's. The error's own words may quote the answer.
            place = traceback.extract_tb(error.__traceback__)[-1]
            log.warning(
                "%s: %s at %s:%s, reading its reply", lane.name, type(error).__name__, place.filename, place.lineno
            )
            raise Fault(Kind.UNREADABLE, "sent a reply that the gateway could not read") from None

    async def _forward(self, body: Body, headers: dict[str, str]) -> bytes:
        adapter, lane = self._adapter, self._lane
        try:
            async with asyncio.timeout(None) as limit:
                alarm = Alarm(lane.timeouts.first_token, lambda: None if limit.expired() else limit.reschedule(0))
                try:
                    await self._check_fit(body)
                    adapter.context = lane.context
                    reply = await self._held.watcher.connection.open(f"/v1/{adapter.api}", encode(body), headers)
                    try:
                        if not adapter.streamed or (not adapter.stream and reply.is_json):
                            data = await reply.read_all()
                            return await off_loop_if_large(len(data), lambda: adapter.whole(data))
                        await self._relay(reply, alarm)
                    finally:
                        await reply.close()
                finally:
                    alarm.stop()
        except TimeoutError:
            if not adapter.finished or adapter.may_go_on:
                what = "was silent" if self._held.progress.events else "sent no token"
                raise Fault(Kind.TIMEOUT, f"{what} for {alarm.seconds:g} s") from None
        except Fault as fault:
            # A finished answer needs no tidy end.
            if fault.kind is not Kind.BROKEN or not adapter.finished or adapter.may_go_on:
                raise
        if not adapter.finished:
            raise Fault(Kind.ERROR, "ended its stream before the answer had finished")
        return adapter.end()

    def _prepare(self) -> Body:
        adapter, lane, demand = self._adapter, self._lane, self._held.demand
        engine = self._held.watcher.engine
        body = adapter.prepare(engine, lane.model)
        if engine.limit_must_fit and demand.max_tokens and lane.context:
            room = lane.context - (demand.counted.get(lane.name) or lane.profile.tokenizer.at_most(demand.prompt))
            if 0 < room < demand.max_tokens:
                body |= {name: room for name in adapter.limit_fields if name in body}
        engine.adapt(body, adapter.api)
        has_tools = Feature.TOOLS in adapter.text.needs
        if has_tools:  # any engine's parser may hold an argument back until it is complete
            self._idle = max(self._idle, lane.timeouts.first_token)
        if (has_tools and engine.buffers_tools) or not adapter.streamed:
            self._held.unobserved()
        return body

    async def _check_fit(self, body: Body) -> None:
        """What only the lane can tell. It is asked under the lease, since asking may load the model."""
        adapter, lane, demand = self._adapter, self._lane, self._held.demand
        engine = self._held.watcher.engine
        if lane.server.engine.truncates and not (lane.context and lane.loaded):
            await self._load_and_look()
        if lane.server.engine.truncates and lane.context:
            if (tokens := needed_context(lane, demand)) >= lane.context:
                summary = f"maximum context length is {lane.context} tokens, the prompt has an estimated {tokens}"
                raise Fault(Kind.CONTEXT, summary)
            if adapter.api is Api.CHAT:
                self._room = lane.context - min(self._held.lease.prompt_tokens, tokens)
        if isinstance(adapter, Chat) and (seam := adapter.seam) and seam.prefix and not lane.settings.continues:
            try:
                able = await engine.continues(body, seam.prefix, seam.in_reasoning)
            except Fault as fault:
                if not fault.status:
                    raise
                able = False
            if not able:
                raise Fault(Kind.UNSUPPORTED, "would start the answer again instead of continuing it")
            self._held.disturbed()

    async def _load_and_look(self) -> None:
        lane = self._lane
        await self._held.watcher.engine.load(lane.model, lane.timeouts.first_token)
        for pause in (0, 0.05, 0.2, 1):  # Ollama may list a model only a moment after saying that it has loaded it
            await asyncio.sleep(pause)
            await self._held.watcher.check()
            if lane.loaded:
                break
        self._held.disturbed()
        if not lane.context:
            raise Fault(Kind.ERROR, "does not tell its context; set `context` for it")

    async def _relay(self, reply: Reply, alarm: Alarm) -> None:
        adapter, held, outlet = self._adapter, self._held, self._outlet
        reader, meter = EventReader(), held.progress
        while True:
            chunk = await reply.read()
            out = b""
            try:
                for name, data in reader.feed(chunk) if chunk else reader.close():
                    out += adapter.take(name, data)
            finally:  # what came before an error in the same read is part of the answer
                if events := adapter.events:
                    adapter.events = 0
                    alarm.since = time.monotonic()
                    if not meter.events:
                        alarm.change(self._idle)
                    held.progressed(events, adapter.count)
                if out:
                    outlet.write(out)
            if not chunk:
                return
            if adapter.loading:
                self._held.disturbed()
            if adapter.finished and adapter.closed:
                alarm.since = time.monotonic() if alarm.seconds != AFTER_FINISH else alarm.since
                alarm.change(AFTER_FINISH)
            elif not adapter.finished and self._room and meter.tokens >= self._room and isinstance(adapter, Chat):
                adapter.cut(Usage(held.lease.prompt_tokens, round(meter.tokens)))
                adapter.usage = NO_USAGE  # an estimate is nothing to learn from
                return
