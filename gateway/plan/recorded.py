"""Turns the history's records into traffic."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

from gateway.config.models import Config, Terms
from gateway.core.model.prefixes import HASH
from gateway.domain import GENERATING, Api, Priority, Way
from gateway.plan.errors import CannotPlan
from gateway.plan.traffic import Arrival, Prefixes, Recorded, Traffic
from gateway.relay.demand import floor_of, may_pause, priority_of, start_within_of
from gateway.telemetry.record import CLIENT_LEFT, OK, Attempt, Record

BLOCK = 16  # tokens
LEAST_CACHED = 128  # tokens; less is only the chat template
PROMPTS_REMEMBERED = 64  # for each lane
SAME_SESSION = 0.9  # of an earlier prompt; a request that shares less has only its system prompt or document


def from_records(records: Sequence[Record], config: Config) -> Traffic:
    """Makes traffic of records. `config`, today's file, tells a request's own terms from its route's and key's."""
    usable = sorted(filter(_asked_a_lane_to_write, records), key=lambda record: record.time)
    sizes = _Sizes(usable)
    conversations = _Conversations()
    known = [(record, size) for record in usable if (size := sizes.of(record))]
    prompts = [conversations.add(record, prompt, reply) for record, (prompt, reply) in known]
    arrivals = []
    for (record, (tokens, reply)), prompt in zip(known, prompts, strict=True):
        arrival = Arrival(record.time, _route_of(record), tokens, reply, prompt.session, Prefixes(prompt.names, BLOCK))
        arrivals.append(_with_terms(replace(arrival, asides=tuple(_asides(record, config))), record, config))
    if not arrivals:
        raise CannotPlan("The history has no answered request in that time. Widen --since, or give --trace FILE.")

    left_out, own_terms = len(records) - len(known), sum(map(_has_own_terms, arrivals))
    beside_outsiders = sum(record.outside_streams > 0 for record in usable)
    counts = {
        "Records left out, being embeddings, speech, clients' errors or of routes that answered nothing": left_out,
        "Requests that were refused or cut short, and are given the sizes of others on their route": sizes.borrowed,
        "Requests that keep a floor, start target or priority that they were recorded with, not the file's": own_terms,
        "Requests that ran beside outside work, which is not replayed": beside_outsiders,
    }
    notes = [f"{what}: {count:,}." for what, count in counts.items() if count]
    lanes_used = frozenset(attempt.lane for record in usable for attempt in record.attempts if attempt.tokens)
    return Traffic(arrivals, "the history", notes, list(map(_as_recorded, usable)), lanes_used)


def _as_recorded(record: Record) -> Recorded:
    return Recorded(
        route=_route_of(record),
        came_at=record.time,
        ended_at=record.time + record.seconds,
        first_token=record.first_token,
        tokens=sum(record.used_tokens),
        is_batch=record.priority == Priority.LOW.name.lower(),
        error=record.error,
        good=record.good,
        start_kept=record.start_kept,
        floor_kept=record.floor_kept,
        pauses=record.pauses,
        waits={record.wait_cause: record.wait} if record.wait_cause else {},
    )


def _has_own_terms(arrival: Arrival) -> bool:
    return any(term is not None for term in (arrival.floor, arrival.start_within, arrival.priority))


def _asked_a_lane_to_write(record: Record) -> bool:
    in_good_faith = record.status < 400 or record.status == CLIENT_LEFT or record.let_down
    return bool(record.route) and record.api in GENERATING and in_good_faith and record.error != "quota_exceeded"


def _route_of(record: Record) -> str:
    """Of a dispatch or of steps, the route that wrote the answer."""
    written_on = (attempt.route for attempt in reversed(record.attempts) if not attempt.aside)
    return next(written_on, None) or record.chosen or record.route or ""


def _answered_asides(record: Record) -> list[Attempt]:
    """The questions and steps whose answers the gateway read itself."""
    return [attempt for attempt in record.attempts if attempt.aside and attempt.outcome == OK]


def _size_of_aside(attempt: Attempt) -> tuple[int, int]:
    return max(attempt.own_prompt_tokens, 1), max(attempt.written_before + attempt.tokens, 1)


def _asides(record: Record, config: Config) -> Iterator[Arrival]:
    for attempt in _answered_asides(record):
        is_question = record.chosen is not None and attempt.step == "dispatch"
        aside = Arrival(record.time, attempt.route, *_size_of_aside(attempt), record.id, key=record.key or "")
        aside = replace(aside, is_aside=True, optional=is_question, restartable=True)
        yield _with_way(aside, [each for each in record.attempts if each.aside and each.step == attempt.step], config)


def _terms_of(route: str, config: Config) -> Terms:
    return config.routes.get(route) or config.other_models or Terms()


def _with_way(arrival: Arrival, attempts: Sequence[Attempt], config: Config) -> Arrival:
    """Limits how it gives way to what its first attempt could do, unless that is not known or the file explains it."""
    route, way = _terms_of(arrival.route, config), attempts[0].way if attempts else None
    if way is None or not may_pause(route, config.keys.get(arrival.key)):
        return arrival
    return replace(
        arrival,
        resumable=arrival.resumable if route.continuation == "never" else way == Way.RESUME,
        restartable=arrival.restartable and way != Way.RUN_ON,
    )


def _with_terms(arrival: Arrival, record: Record, config: Config) -> Arrival:
    """Adds the terms that applied to it. Those that the file does not explain are taken for the request's own."""
    route, key = _terms_of(arrival.route, config), config.keys.get(record.key or "")
    priority = Priority[record.priority.upper()] if record.priority else priority_of(route, key)
    own_floor = record.floor != floor_of(route, key)
    left_the_queue = record.status == CLIENT_LEFT and not record.attempts
    arrival = replace(
        arrival,
        key=record.key or "",
        max_tokens=record.max_tokens or None,
        floor=record.floor if own_floor else None,
        strict=own_floor and not record.below_floor,
        start_within=None if record.start_within == start_within_of(route, key) else record.start_within or 0,
        priority=None if priority is priority_of(route, key) else priority,
        resumable=record.api != Api.COMPLETIONS,
        restartable=not record.stream,
        patience=record.seconds if left_the_queue else math.inf,
    )
    return _with_way(arrival, [attempt for attempt in record.attempts if not attempt.aside], config)


def _own_size(record: Record) -> tuple[int, int] | None:
    """The tokens of its prompt and its reply, without its asides'."""
    asides = list(map(_size_of_aside, _answered_asides(record)))
    prompt = (record.prompt_tokens or 0) - sum(tokens for tokens, _ in asides)
    reply = record.completion_tokens - sum(tokens for _, tokens in asides)
    return (prompt, reply) if prompt > 0 and reply > 0 else None


class _Sizes:
    """Only an engine counts tokens, so a request that none answered borrows the size of one that was answered."""

    def __init__(self, records: Sequence[Record]) -> None:
        by_route = defaultdict(list)
        for record in records:
            if size := _own_size(record):
                by_route[_route_of(record)].append(size)
        self._lenders = {route: cycle(sizes) for route, sizes in by_route.items()}
        self.borrowed = 0

    def of(self, record: Record) -> tuple[int, int] | None:
        if (size := _own_size(record)) or not (lender := self._lenders.get(_route_of(record))):
            return size
        self.borrowed += 1
        prompt, reply = next(lender)
        return prompt, record.completion_tokens or min(reply, record.max_tokens or reply)


@dataclass(slots=True)
class _Prompt:
    session: str
    tokens: int
    left_in_cache: int  # tokens, with its reply
    names: bytes  # of its blocks


class _Conversations:
    """A record says how much of its prompt was cached, but not whose that was.

    It is taken to be the shortest of its lane's recent prompts that is long enough, and the two get a prefix in
    common. The replay then finds it cached only on a lane that has served the earlier one.
    """

    def __init__(self) -> None:
        self._recent: defaultdict[str, deque[_Prompt]] = defaultdict(lambda: deque(maxlen=PROMPTS_REMEMBERED))

    def add(self, record: Record, tokens: int, reply: int) -> _Prompt:
        """Links a request's prompt to the earlier one that it found cached."""
        prompt = _Prompt(record.id, tokens, tokens + reply, random.Random(record.id).randbytes(tokens // BLOCK * HASH))
        lane = next((attempt.lane for attempt in record.attempts if not attempt.aside), "")
        cached, recent = min(record.cached_tokens or 0, tokens), self._recent[lane]
        long_enough = [each for each in reversed(recent) if each.left_in_cache >= cached >= LEAST_CACHED]
        if long_enough:
            earlier = min(long_enough, key=lambda each: each.left_in_cache)
            shared = earlier.names[: cached // BLOCK * HASH]
            prompt.names = shared + prompt.names[len(shared) :]
            prompt.session = earlier.session if cached >= SAME_SESSION * earlier.tokens else prompt.session
        recent.append(prompt)
        return prompt
