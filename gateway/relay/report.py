"""What is told of a request's attempts: in its record, its trace and its headers."""

import sys
import time

from gateway.core.messages import Dropped, Wait
from gateway.core.model.speed.sampler import was_cut
from gateway.relay.call import Call, Sink
from gateway.runtime.lease import HeldLease
from gateway.telemetry import record


class Report:
    def __init__(self, call: Call, route: str, sink: Sink, part: str | None) -> None:
        self._call = call
        self._route = route
        self._sink = sink
        self._part = part
        self._waited = 0.0  # seconds, since the last attempt
        self._last: record.Attempt | None = None
        self._uncounted: tuple[record.Attempt, int] | None = None  # one that was paused first, and what it expected

    def waited(self, seconds: float, wait: Wait) -> None:
        self._waited += seconds
        self._call.record.note_wait(seconds, wait.cause, wait.reasons)

    def attempt_began(self, held: HeldLease, continues: bool) -> record.Attempt:
        lane, speed, call = held.lane, held.predicted_speed, self._call
        entry = record.Attempt(lane.name, lane.server.engine.name, lane.model, self._route, wait=self._waited)
        entry.step, entry.aside, entry.continues = self._part or call.last_step, bool(self._part), continues
        entry.floor, entry.below_floor, entry.predicted_speed = held.floor, held.below_floor, speed
        if last := self._last:
            entry.resumes = last.outcome == record.PAUSED
            entry.written_before = last.written_before + last.tokens if continues else 0
            call.record.end_pause()
        call.record.attempts.append(entry)
        self._waited, self._last = 0, entry
        self._sink.headers |= {
            "x-pacelane-lane": lane.name,
            "x-pacelane-wait-ms": str(round(call.record.wait * 1000)),
            "x-pacelane-predicted-speed": f"{speed:.1f}" if speed else "",
            "x-pacelane-below-floor": "true" if held.below_floor else "",
        }
        return entry

    def attempt_ended(self, held: HeldLease, entry: record.Attempt) -> None:
        usage, stream, lease = held.outcome.usage, held.progress, held.lease
        entry.seconds = time.monotonic() - lease.admitted_at
        entry.prompt_tokens, entry.outside_streams = usage.prompt, stream.outside
        self._note_cache(held, entry)
        entry.tokens = usage.completion or max(round(stream.tokens), stream.events)
        _estimate_uncounted(held, entry)
        unsure = 0 if held.lane.name in held.demand.counted else held.demand.prompt.unsure
        entry.prompt_cut = bool(usage.prompt and was_cut(held.lane, lease.prompt_tokens - unsure, usage.prompt))
        if stream.events:
            entry.first_token = stream.first_at - lease.admitted_at
            entry.speed = _speed(held, entry.tokens)
            self._call.record.note_tokens(entry, stream.first_at, stream.last_at)
        if entry.resumes:
            entry.read_again = self._read_again(held, entry)
        entry.way, entry.why_not_resumed = lease.state.way.value, lease.state.why_not_resumed or None
        if entry.outcome == record.PAUSED and held.pause:
            entry.pause_cause, entry.paused_for = held.pause.cause.value, held.pause.for_request
        self._call.trace.end_attempt(entry)

    def _note_cache(self, held: HeldLease, entry: record.Attempt) -> None:
        """A resume finds its own work too, so its count only bounds that of an attempt that was paused without one."""
        reuse, found = held.reuse, _found(held)
        if entry.resumes:
            if self._uncounted and found is not None:
                paused, expected = self._uncounted
                paused.cached_tokens, self._uncounted = min(expected, found), None
            return
        entry.cached_tokens = found
        self._uncounted = (entry, reuse.expected) if found is None else None
        if miss := reuse.miss(reuse.expected if found is None else found):
            seconds = held.lane.profile.prefill_seconds(miss.tokens) or 0
            entry.cache_miss = record.CacheMiss(miss.cause.value, miss.tokens, miss.message, seconds)

    def _read_again(self, held: HeldLease, entry: record.Attempt) -> int:
        """Tokens that were cached at the pause and had to be prefilled again: counted by the engine, or estimated."""
        resume, usage = held.demand.resume, held.outcome.usage
        if resume is None or not (held.progress.events or entry.outcome in (record.OK, record.PAUSED)):
            return 0
        cached = held.reuse.expected if (found := _found(held)) is None else found
        return max(min(resume.read, usage.prompt or held.lease.prompt_tokens) - cached, 0)


def _found(held: HeldLease) -> int | None:
    return held.reuse.found(held.outcome.usage)


def _estimate_uncounted(held: HeldLease, entry: record.Attempt) -> None:
    """Estimates the tokens of an attempt that ended before its lane gave counts, so that it is still charged."""
    outcome, lease = held.outcome, held.lease
    unsent = isinstance(outcome, Dropped) and not outcome.sent
    if unsent or (entry.failed and not entry.tokens):
        return
    if outcome.usage.prompt is None:
        entry.estimated_prompt_tokens = lease.prompt_tokens
    if outcome.usage.completion is None and lease.decodes and not lease.state.watched:
        credited = min(round(lease.tokens_at(time.monotonic())), lease.max_tokens or sys.maxsize)
        entry.estimated_tokens = max(credited - entry.tokens, 0)


def _speed(held: HeldLease, tokens: int) -> float | None:
    stream, lease = held.progress, held.lease
    visible = lease.state.watched or tokens <= 2 * stream.events
    if not visible or stream.last_at <= stream.first_at:
        return None
    # An end-of-text token is counted and has no event, so it has no time either.
    timed = stream.events if tokens == stream.events + 1 else tokens / lease.slots
    return (timed - 1) / (stream.last_at - stream.first_at)
