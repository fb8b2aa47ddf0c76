"""Sends one line of a job through the relay, and judges what came of it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gateway.config.models import Key
from gateway.core.fleet import breaker
from gateway.core.fleet.inventory import Fleet
from gateway.domain import Priority, Refusal, Run
from gateway.jobs import results
from gateway.jobs.nouns import ENDPOINTS, Line, Part, Result
from gateway.jobs.reading import envelope_of
from gateway.protocols import PROTOCOLS
from gateway.protocols.reply_id import id_of_reply
from gateway.protocols.request import Request
from gateway.relay.attribution import TAG, as_header
from gateway.relay.call import Call, Sink
from gateway.relay.errors import error_body
from gateway.relay.offload import off_loop_if_large
from gateway.relay.routing import names_a_route
from gateway.relay.serve import Requests, new_request_id
from gateway.telemetry.record import Record

# That a lane fails under. All but the first are made alone, and the last once the lane's breaker has judged it, so the
# line itself is then the cause.
MOST_TRIES = breaker.FAILURES + 1
# These say nothing of the line, and time or a reload may end them.
PASSING = frozenset({
    "queue_full", "queue_timeout", "quota_exceeded", "no_lane_available", "shutting_down", "client_left",
    "lane_failed", "lane_timeout", "model_not_found", "route_forbidden",
})  # fmt: skip


def is_last_try(line: Line) -> bool:
    return line.tries + 1 >= MOST_TRIES


class Later(NamedTuple):
    """The line is to be sent again, and has used none of its tries."""

    code: str


class Broke:
    """A lane failed under it, and it has tries left."""


Outcome = Result | Later | Broke


class LineCaller:
    """The relay's `Caller` and `Sink` for one line."""

    def __init__(self, part: Part, line: Line, run: Run, key: Key | None, on_admitted: Callable[[], None]) -> None:
        self.headers: dict[str, str] = {}
        self.is_withdrawn = False  # set before its task is cancelled
        self._part, self._line, self._run, self._key = part, line, run, key
        self._on_admitted = on_admitted
        self._protocol = PROTOCOLS[ENDPOINTS[part.endpoint]]
        self._body = self._reply = b""

    async def send(self, requests: Requests, fleet: Fleet, text: bytes) -> Outcome:
        self._fleet = fleet
        envelope = await off_loop_if_large(len(text), partial(envelope_of, text))
        self._body = bytes(envelope.body)
        terms = {"x-pacelane-priority": "low", "x-request-id": self._part.job}
        terms[TAG] = as_header((self._part.labels or {}).get("tag", ""))
        record = await requests.serve(new_request_id(), self._protocol.api, terms, self)
        if retry := self._reason_to_retry(record):
            return retry
        result = partial(results.replied, self._line, envelope, record, self._reply)
        return await off_loop_if_large(len(self._reply), result)

    def _reason_to_retry(self, record: Record) -> Later | Broke | None:
        if record.error is None:
            return None
        if record.broke_a_lane and record.status >= 500 and record.error != "shutting_down":
            return None if is_last_try(self._line) else Broke()
        return Later(record.error) if record.error in PASSING else None

    # As a caller

    def authenticate(self) -> tuple[str, Key | None]:
        return self._part.key, self._key

    async def read(self, call: Call) -> Request:
        call.run = self._run
        request = await off_loop_if_large(len(self._body), partial(self._protocol, self._body))
        if not names_a_route(self._fleet, request.model):  # an alias that a reload has removed
            request.model = self._part.model
        return request

    async def admit(self, priority: Priority) -> Sink:
        return self

    async def finish(self) -> None:
        pass

    def release(self) -> None:
        self._body = b""

    def has_left(self) -> bool:
        return self.is_withdrawn

    async def refuse(self, refusal: Refusal) -> None:
        self._reply = error_body(refusal, self._protocol)

    def reply_id(self) -> str | None:
        return id_of_reply(self._reply)

    # As a sink

    def admitted(self, seconds: float) -> None:
        self._on_admitted()

    async def write(self, data: bytes) -> None:
        self._reply += data

    def end_with(self, data: bytes) -> None:
        self._reply += data
