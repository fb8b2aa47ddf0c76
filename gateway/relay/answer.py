"""An answer across all of its attempts: what the client has had, and what is held back. It knows no protocol."""

from dataclasses import dataclass, field, replace

from gateway.domain import NO_USAGE, Usage
from gateway.engines.resuming import why_not_resumed
from gateway.protocols.cache_counts import CountFilter
from gateway.protocols.delta import Delta, Part
from gateway.protocols.request import Prefix, Request, WholeReply
from gateway.protocols.text import Text
from gateway.relay.continuation import Continuation

# Text tokenizes a little differently from how it was written. Only a count this far above ours shows that events held
# several tokens.
RECOUNT_RATIO, RECOUNT_TOKENS = 1.3, 2


@dataclass(slots=True)
class _Stretch:
    """The current attempt's share of the answer."""

    streamed: bool = True  # by the lane
    opening: list[Delta] = field(default_factory=list)  # held until a token, so that a failure can be retried unseen
    ending: list[Delta] = field(default_factory=list)  # held until success is known, or failure would look like it
    whole: WholeReply | None = None
    usage: Usage = NO_USAGE  # the lane's own
    events: int = 0  # with a token, of those that have been let through
    count: int | None = None  # the lane's running count at the last of them
    blank: int = 0  # how many at their end were white space
    cut: bool = False  # the gateway ended it


@dataclass(slots=True)
class _Said:
    """What has been let through to the writer."""

    begun: bool = False  # there was a token in it
    text: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    only_text: bool = True
    ending: bool = False  # the writer has been told to end it
    tokens: int = 0  # of the attempts before this one, as far as they are in the prefix
    counted: bool = True  # False while `tokens` rests on a count of events
    prompt_tokens: int | None = None  # if the first of those attempts told


class Answer:
    """For each attempt: `begin`, then `add` each delta, then `end`, `break_off` or `start_afresh`."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.continuation: Continuation | None = None  # set once an attempt has left part of the answer
        self.engine: str | None = None  # the name of the one that the current attempt runs on
        self.count_filter: CountFilter | None = None  # for what `add` returns and what `add_whole` is given
        self._writer = request.writer
        self._said = _Said()
        self._stretch = _Stretch()
        self._cached: int | None = None  # prompt tokens, before the request's own slices and attempts added to them
        self._rest: bytes | None = None

    @property
    def committed(self) -> bool:
        """The client has had a token, so the answer can only go on from there."""
        return self._said.begun and self.request.stream

    @property
    def text(self) -> str:
        return whole.text if (whole := self._stretch.whole) else "".join(self._said.text)

    @property
    def tokens_left(self) -> int | None:
        """The limit for the next attempt."""
        limit = self.request.max_tokens
        return None if limit is None else max(limit - self._said.tokens, 0)

    @property
    def spent(self) -> bool:
        """Earlier attempts have left no token to write."""
        return self.continuation is not None and self.tokens_left == 0

    def why_not_continued(self) -> str | None:
        """What would keep another attempt from going on, if this one stopped now. It may be asked at any time."""
        if obstacle := self.request.why_not_continued():
            return obstacle
        if not self._said.only_text:
            return "it is a tool call"
        if self._said.ending:
            return "its ending could not be read"
        if not self._stretch.streamed:
            return "its lane does not stream it"
        if self.engine and self._stretch.events:  # the engine that wrote it matters as much as the one that goes on
            return why_not_resumed(self.request, self.engine, in_reasoning=self._in_reasoning)
        return None

    @property
    def ends_in_space(self) -> bool:
        pieces = self._said.text or self._said.reasoning
        return bool(pieces) and pieces[-1][-1].isspace()

    @property
    def _in_reasoning(self) -> bool:
        return bool(self._said.reasoning) and not any(map(str.strip, self._said.text))

    def next_request(self) -> Request:
        """What the next attempt asks of its lane."""
        if self.continuation is None:
            return self.request
        return self._request_after(self.continuation.prefix)

    def next_prompt(self) -> Text:
        """The text of that request."""
        return self._prompt_with(self.continuation.prefix) if self.continuation else self.request.text

    def rest_from_here(self) -> tuple[Continuation, Request, Text]:
        """What would be asked, but for its limit, if this attempt stopped now."""
        continuation = Continuation("".join(self._said.text), "".join(self._said.reasoning))
        prefix = continuation.prefix
        return continuation, self._request_after(prefix), self._prompt_with(prefix)

    def _request_after(self, prefix: Prefix) -> Request:
        rest = self.request.continuing(prefix, self.tokens_left)
        rest.rest_of = self.request, prefix
        return rest

    def _prompt_with(self, prefix: Prefix) -> Text:
        asked = self.request.text
        pieces, starts = [*asked.pieces, prefix.reasoning, prefix.text], [*asked.starts, len(asked.pieces)]
        return replace(asked, pieces=pieces, messages=asked.messages + 1, starts=starts)

    def begin(self, streamed: bool) -> None:
        self._stretch = _Stretch(streamed)

    def add(self, delta: Delta) -> bytes:
        """Returns what the client gets now."""
        stretch, part = self._stretch, delta.part
        stretch.usage = delta.usage or stretch.usage
        if self.continuation:
            if not delta.token and part is not Part.ENDING:
                return b""  # the client has had an opening
            self.continuation.join(delta)
        earlier = self._reopen(delta.choice) if delta.reopens and stretch.ending else b""
        if part is Part.BODY:
            return earlier + self._let_through(delta)
        if part is Part.ENDING:
            stretch.ending.append(delta)
        elif part is Part.PROGRESS:
            return self._writer.write(delta)
        return earlier

    def found_cached(self, tokens: int | None) -> None:
        """Only the first such count is of what other requests had left."""
        if self._cached is None:
            self._cached = tokens

    def withhold_cache_counts(self) -> None:
        """It holds for the rest of the answer, since the last counts are made from those of every attempt."""
        self.count_filter = self.count_filter or CountFilter(self.request.api, self.request.stream)

    def add_whole(self, reply: WholeReply) -> None:
        self._stretch.whole = reply

    def cut(self, usage: Usage) -> None:
        """Finishes the answer here, as a lane does at a limit. `usage` is the estimate for this attempt."""
        self._stretch.cut = True
        self.add(Delta(Part.ENDING, finish="length", usage=usage))

    def end(self) -> bytes:
        """The rest of an answer that has finished. Only the first call reads the lane's ending, and can fail."""
        if self._rest is None:
            self._said.ending = True
            self._rest = self._write_rest()
        return self._rest

    def _write_rest(self) -> bytes:
        stretch = self._stretch
        if stretch.whole:
            return stretch.whole.data
        opening = self._release_opening()
        for delta in stretch.ending:
            self._note(delta)
        own_count = self.continuation or stretch.cut or (self._cached is not None and stretch.usage.cached)
        rest = opening + self._writer.end(stretch.ending, self._total() if own_count else None)
        return self.count_filter.apply(rest) if self.count_filter else rest

    def break_off(self, tokens_per_event: float = 1) -> None:
        """The attempt has failed or been paused. The next goes on from what was let through; the rest is dropped."""
        said, stretch = self._said, self._stretch
        if stretch.events:
            self.found_cached(stretch.usage.cached)
            if stretch.count and not self.continuation:
                said.prompt_tokens = stretch.usage.prompt
            # White space at the end is left out of the prefix, so the next lane writes and counts it again.
            written = stretch.count or round(stretch.events * max(tokens_per_event, 1))
            said.tokens += max(written - stretch.blank, 0)
            said.counted = said.counted and bool(stretch.count)
        if said.begun:
            self.continuation = Continuation("".join(said.text), "".join(said.reasoning))
        else:
            self.start_afresh()
        self._stretch = _Stretch()

    def start_afresh(self) -> None:
        """Drops all that has been written, none of which the client has had."""
        assert not self.committed
        self.continuation, self._said, self._stretch = None, _Said(), _Stretch()
        self._writer.start_afresh()

    @property
    def uncounted(self) -> str:
        """The text so far, if only its events have been counted."""
        return "" if self._said.counted or not self.continuation else "".join(reversed(self.continuation.prefix))

    def recount(self, tokens: int) -> None:
        """Takes a tokenizer's count of `uncounted`."""
        if tokens > RECOUNT_RATIO * self._said.tokens + RECOUNT_TOKENS:
            self._said.tokens = tokens
        self._said.counted = True

    def _let_through(self, delta: Delta) -> bytes:
        if self._said.begun:
            events = self._writer.write(delta)
        elif delta.token:
            events = self._release_opening() + self._writer.write(delta)
            self._said.begun = True
        else:
            self._stretch.opening.append(delta)
            return b""
        self._note(delta)
        return events

    def _release_opening(self) -> bytes:
        opening, self._stretch.opening = self._stretch.opening, []
        for delta in opening:
            self._note(delta)
        return b"".join(map(self._writer.write, opening))

    def _reopen(self, choice: int | None) -> bytes:
        held = self._stretch.ending
        self._stretch.ending = [delta for delta in held if delta.choice != choice]
        return b"".join(self._let_through(delta) for delta in held if delta.choice == choice)

    def _note(self, delta: Delta) -> None:
        said, stretch = self._said, self._stretch
        if delta.text:
            said.text.append(delta.text)
        if delta.reasoning:
            said.reasoning.append(delta.reasoning)
        if delta.beyond_text:
            said.only_text = False
        if delta.token:
            stretch.events += 1
            stretch.count = delta.count
            stretch.blank = 0 if delta.text.strip() or delta.reasoning.strip() else stretch.blank + 1

    def _total(self) -> Usage:
        """The last lane counted what it continued as prompt."""
        said, last = self._said, self._stretch.usage
        prompt = said.prompt_tokens or max((last.prompt or 0) - said.tokens, 0)
        completion = said.tokens + (last.completion or self._stretch.events)
        most_cached = prompt if self._cached is None else min(self._cached, prompt)
        return Usage(prompt, completion, last.cached and min(last.cached, most_cached))
