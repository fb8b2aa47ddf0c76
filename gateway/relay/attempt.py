"""One attempt: send the request to the lane that is held, and relay what comes back."""

import asyncio
import logging
import time
import traceback
from contextlib import suppress
from functools import partial

from gateway.core.messages import Limitation
from gateway.domain import NO_USAGE, SOUND, Feature, Kind, Refusal, Resume, Usage
from gateway.engines.connection import Reply
from gateway.engines.faults import Fault, ReadingReply
from gateway.engines.openai import OnClose
from gateway.protocols.delta import Part
from gateway.protocols.request import Request, Source
from gateway.protocols.stream import Reader, Stage
from gateway.relay import resuming, slices, unstreamed, window
from gateway.relay.answer import Answer
from gateway.relay.call import Sink
from gateway.relay.idle_timer import IdleTimer
from gateway.relay.offload import off_loop_if_large
from gateway.relay.outgoing import Outgoing, expected_decode_seconds, expected_sound_seconds, outgoing
from gateway.relay.pause import Pauser
from gateway.runtime.lease import HeldLease

log = logging.getLogger("pacelane")

# Seconds that a paused attempt keeps its lease. An engine that found the closed socket and the next request at once
# could take them in either order, and so hold one request more than it has slots.
AFTER_PAUSE = 0.025
AFTER_CLOSE = 2  # seconds that a lane gets for its last byte, once it has said that nothing more will come


class Attempt:
    def __init__(self, held: HeldLease, answer: Answer, sink: Sink) -> None:
        self.sent = False  # the lane was asked to write
        self.usage = NO_USAGE  # the lane's own counts, as far as it has given any
        self._held = held
        self._lane = held.lane
        self._engine = held.watcher.engine
        self._answer = answer
        self._sink = sink
        self._is_sound = answer.request.api in SOUND
        self._idle = held.lane.timeouts.idle
        self._reader: Reader | None = None  # once the lane streams
        self._hard_to_stop: unstreamed.HardToStop | None = None  # once such a request has been sent
        self._has_whole_reply = False
        self._pauser: Pauser  # while it runs

    async def run(self, headers: dict[str, str]) -> Resume | None:
        """Brings the answer to where it can `end`, or is paused and returns how to resume, or raises a Fault.

        In each case the lane's socket has been closed. If it is cancelled, the socket and the lease may outlive it.
        """
        try:
            async with asyncio.timeout(None) as scope:
                with Pauser(self._held, self._answer, self, lambda: scope.reschedule(0)) as pauser:
                    self._pauser = pauser
                    await self._write(headers)
        except TimeoutError:
            if not scope.expired():
                raise
            await self._close()
            await asyncio.sleep(max(pauser.stopping_time, AFTER_PAUSE))
            return pauser.resume
        except asyncio.CancelledError:
            if request := self._hard_to_stop:
                self._hard_to_stop = None
                request.abandon()
            raise
        finally:
            del self._pauser  # it refers back to this attempt, and a cycle would keep the request's body in memory
            if self._hard_to_stop:
                await self._close()
        return None

    @property
    def is_over(self) -> bool:
        """Whether the lane has finished the answer, so that a pause would free nothing."""
        return self._finished or self._has_whole_reply

    def seconds_to_stop(self) -> float | None:
        """How long the lane needs to stop once the socket is closed, or None if it would not stop."""
        return self._hard_to_stop.seconds_to_stop() if self._hard_to_stop else 0

    async def _close(self) -> None:
        if request := self._hard_to_stop:
            self._hard_to_stop = None
            await request.close()

    async def _write(self, headers: dict[str, str]) -> None:
        await self._recount()
        if self._answer.spent:
            self._answer.cut(Usage(self._held.lease.prompt_tokens, 0))
            return
        self._engine.check(self._answer.request)
        asked = outgoing(self._answer.next_request(), self._held)
        self._begin(asked)
        try:
            await self._exchange_in_time(asked, headers)
            with ReadingReply():
                self._answer.end()  # while a malformed ending can still be this attempt's fault
        except (AttributeError, LookupError, TypeError, ValueError, Refusal) as error:
            if isinstance(error, Refusal) and error.code != "invalid_request":
                raise
            # The place is logged in case the mistake is the gateway's. The error's own words may quote the answer.
            place = traceback.extract_tb(error.__traceback__)[-1]
            name = type(error).__name__
            log.warning("%s: %s at %s:%s, reading its reply", self._lane.name, name, place.filename, place.lineno)
            raise Fault(Kind.UNREADABLE, "sent a reply that the gateway could not read") from None

    async def _recount(self) -> None:
        """Has this lane count the answer so far, since an earlier one may have put several tokens in an event."""
        if text := self._answer.uncounted:
            with suppress(Fault):
                self._answer.recount(await self._engine.count_text(self._lane.model, text) or 0)

    def _begin(self, asked: Outgoing) -> None:
        self.sent = True
        self._answer.begin(asked.streamed)
        if asked.withholds_counts:
            self._answer.withhold_cache_counts()
        has_tools = Feature.TOOLS in asked.request.text.needs
        if has_tools:  # any engine's parser may hold an argument back until it is complete
            self._idle = max(self._idle, self._lane.timeouts.first_token)
        if (has_tools and self._engine.buffers_tools) or not asked.streamed:
            self._held.limited(Limitation.UNSEEN, "its tokens cannot be seen as they are decoded")
        decodes_unstreamed = not asked.streamed and self._held.lease.decodes
        if decodes_unstreamed and self._engine.on_close(self._lane.model) is OnClose.UNKNOWN:
            self._held.limited(Limitation.NO_PAUSE, unstreamed.MAY_NOT_STOP)
        if self._is_sound and self._engine.on_close(self._lane.model) is not OnClose.STOPS:
            self._held.limited(Limitation.NO_PAUSE, "its engine is not known to stop work on sound")

    async def _exchange_in_time(self, asked: Outgoing, headers: dict[str, str]) -> None:
        """Runs the exchange under the lane's timeouts. Silence or a broken connection after the answer is no fault."""
        patience = self._lane.timeouts.first_token
        if self._is_sound:
            patience += expected_sound_seconds(asked, self._held)
        elif not asked.streamed:  # its first token comes with its last
            patience += expected_decode_seconds(asked, self._held)
        try:
            async with asyncio.timeout(None) as limit:

                def give_up() -> None:
                    if not limit.expired():
                        limit.reschedule(0)

                timer = IdleTimer(patience, lambda: None if self._slice_has_come(timer) else give_up())
                self._held.on_abandoned = give_up
                try:
                    await self._exchange(asked, headers, timer)
                finally:
                    self._held.on_abandoned = None
                    timer.stop()
        except TimeoutError:
            if not self._finished:
                what = "was silent" if self._held.progress.events else "sent no token"
                summary = "has hung" if self._lane.silence.hung else f"{what} for {timer.seconds:g} s"
                raise Fault(Kind.TIMEOUT, summary) from None
        except Fault as fault:
            if fault.kind is not Kind.BROKEN or not self._finished:
                raise

    def _slice_has_come(self, timer: IdleTimer) -> bool:
        """Whether a slice has been prefilled within the timeout, which then counts from that slice."""
        if self._held.progress.events or self._held.sliced_at <= time.monotonic() - timer.seconds:
            return False
        timer.since = self._held.sliced_at
        return True

    @property
    def _finished(self) -> bool:
        return self._reader is not None and self._reader.stage >= Stage.FINISHED

    async def _exchange(self, asked: Outgoing, headers: dict[str, str], timer: IdleTimer) -> None:
        continuation = self._answer.continuation
        if self._engine.may_sleep:
            await self._engine.require_awake()
        await self._engine.wait_until_loaded(self._lane.model, self._held.may_need_load, timer.seconds)
        if self._engine.is_proxy:
            await self._identify_engine_behind()
        if Feature.TOOL_CALL in self._held.demand.needs:
            await self._require_tool_calls()
        room = await window.room_for_answer(self._held, asked)
        if continuation and not self._held.resumes_here:  # a lane is asked before it is paused
            await resuming.require_continuing(self._held, asked, continuation)
            self._held.disturbed()
        await resuming.make_repeat_safe(self._held, asked)
        if self._held.slice_tokens or self._held.may_need_checkpoint:
            await slices.prefill(self._held, asked, self._answer)
            timer.since = time.monotonic()
        if self._held.lease.decodes and not (self._held.lease.state.watched or self._held.demand.pausable):
            self._held.limited(Limitation.NO_STOP_IN_PREFILL)  # from here on it may be past its first token, unseen
        if self._held.reuse.skips_cache and not self._held.sliced_at:  # after a slice, the best match is its own
            self._engine.skip_cache(asked.body, asked.request.api)
        if not asked.streamed and self._held.lease.decodes and unstreamed.is_hard_to_stop(self._held):
            exchange = asyncio.create_task(self._send(asked, headers, timer, room))
            self._hard_to_stop = unstreamed.HardToStop(self._held, exchange, timer.seconds)
            await self._hard_to_stop.wait()
        else:
            await self._send(asked, headers, timer, room)

    async def _identify_engine_behind(self) -> None:
        """Whether it would cut the prompt may show only once its model has been loaded."""
        if await self._engine.identify(self._lane.model, self._lane.timeouts.first_token):
            await self._held.watcher.check()
            self._held.disturbed()

    async def _require_tool_calls(self) -> None:
        """Admission knows only of a loaded model that it would drop the tools."""
        lane = self._lane
        if Feature.TOOL_CALL in lane.limits.lacks or not (
            lane.loaded or await self._engine.can_call_tools(lane.model, lane.timeouts.first_token)
        ):
            raise Fault(Kind.UNSUPPORTED, f"does not serve {Feature.TOOL_CALL}")

    async def _send(self, asked: Outgoing, headers: dict[str, str], timer: IdleTimer, room: int | None) -> None:
        """Sends the request itself, and takes all of its reply."""
        request = asked.request
        path, payload = self._engine.path_of(request), request.payload(asked.body)
        try:
            reply = await self._held.watcher.connection.open(path, payload.data, headers, payload.content_type)
        except Fault as fault:
            raise window.with_advice(self._held, fault) from None
        unique_ids = self._engine.unique_ids
        source = Source(asked.max_tokens, self._lane.context, unique_ids, reply.content_type, reply.has_length)
        try:
            with ReadingReply():
                if not asked.streamed or request.comes_whole(source):
                    await self._take_whole(reply, request, source)
                else:
                    self._reader = request.reader(source)
                    if self._reader.content_type:
                        self._sink.headers["content-type"] = self._reader.content_type
                    # In a task of its own, or each token would be woken through every frame up to the HTTP server's.
                    relay = self._relay(reply, self._reader, timer, room if request.plain_stream else None)
                    await asyncio.create_task(relay)
        finally:
            await reply.close()

    async def _take_whole(self, reply: Reply, request: Request, source: Source) -> None:
        data = await reply.read_all()
        self._has_whole_reply = True
        whole = await off_loop_if_large(len(data), lambda: request.read_whole(data, source))
        if counts := self._answer.count_filter:
            whole = whole._replace(data=await off_loop_if_large(len(data), partial(counts.apply, whole.data)))
        self.usage = whole.usage
        if whole.content_type:
            self._sink.headers["content-type"] = whole.content_type
        self._answer.add_whole(whole)

    async def _relay(self, reply: Reply, reader: Reader, timer: IdleTimer, room: int | None) -> None:
        """Passes the stream on, and cuts it after `room` tokens, when the lane would start to forget the prompt."""
        progress = self._held.progress
        while chunk := await reply.read():
            if deciding := self._pauser.deciding:
                await deciding
            await self._take_chunk(chunk, reader, timer)
            if reader.stage is Stage.CLOSED and timer.seconds != AFTER_CLOSE:
                timer.since = time.monotonic()
                timer.change(AFTER_CLOSE)
            elif room and progress.tokens >= room and reader.stage is Stage.WRITING:
                self._answer.cut(Usage(self._held.lease.prompt_tokens, round(progress.tokens)))
                self.usage = NO_USAGE
                return
        await self._take_chunk(b"", reader, timer)
        if reader.stage is Stage.WRITING:
            raise Fault(Kind.ERROR, "ended its stream before the answer had finished")

    async def _take_chunk(self, chunk: bytes, reader: Reader, timer: IdleTimer) -> None:
        out, events, count = b"", 0, None
        try:
            for delta in reader.feed(chunk):
                self.usage = delta.usage or self.usage
                if delta.token:
                    events, count = events + 1, delta.count or count
                elif delta.part is Part.LOADING:
                    self._held.disturbed()
                out += self._answer.add(delta)
        finally:  # what came before an error in the same read is part of the answer
            if events:
                timer.since = time.monotonic()
                if not self._held.progress.events:
                    timer.change(self._idle)
                if not self._is_sound:
                    self._held.progressed(events, count)
                elif self._held.lease.state.stoppable:  # its events are no decode, so admission still sees a prefill
                    self._held.limited(Limitation.NO_PAUSE, "its client has had part of it")
            if out:
                counts = self._answer.count_filter
                await self._sink.write(counts.apply(out) if counts else out)
