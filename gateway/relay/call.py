"""One client request as the relay sees it: who asks, on what terms, and where the answer goes."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from gateway.config import models
from gateway.domain import Priority, Run, invalid
from gateway.protocols import fields
from gateway.runtime.quotas import Meter
from gateway.telemetry.record import Record
from gateway.telemetry.spans import Trace

NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
HEADER_VALUE = re.compile(r"[ -~]+")
PRIORITIES = {priority.name.lower(): priority for priority in Priority}
START_WITHIN, PAUSE = "x-pacelane-start-within", "x-pacelane-pause"
FORWARDED = ("anthropic-version", "anthropic-beta")  # the only headers of the client's that reach a lane


class Sink(Protocol):
    """Where an answer goes. No method waits for the client."""

    headers: dict[str, str]  # sent with the first bytes

    def admitted(self, seconds: float) -> None:
        """From now on, so many seconds of silence bring a streaming client a heartbeat."""

    async def write(self, data: bytes) -> None:
        """Events in the middle of a stream."""

    def end_with(self, data: bytes) -> None:
        """The rest of a stream, or all of a reply that is not streamed."""


@dataclass(slots=True, kw_only=True)
class Asker:
    """Who asks, and the terms that the request itself sets. One that is None is left to its key and its route."""

    key_name: str = ""
    key: models.Key | None = None
    cache_group: str = ""  # as `Demand.cache_group`
    floor: float | None = None
    priority: Priority | None = None
    start_within: float | None = None  # seconds; 0 for no target
    pausable: bool = True  # after its first token
    limited: bool = True  # whether it waits for its key's `max_streams`
    run: Run | None = None  # for a line of a job


@dataclass(slots=True)
class Call(Asker):
    record: Record
    trace: Trace
    meter: Meter | None = None  # if it has a key
    media_urls: bool = False  # a route that it has come through allows them
    last_step: str | None = None  # the name of the step whose answer is relayed
    headers: dict[str, str] = field(default_factory=dict)  # for lanes

    def read_terms(self, headers: Mapping[str, str], body: fields.Body, suffix: str | None) -> None:
        """Reads the floor, priority and start target that the request asks for, and takes them out of the body.

        Each floor that is given must be valid, though only the first counts.
        """
        in_body = fields.field(body, "throughput_floor") if "throughput_floor" in body else None
        body.pop("throughput_floor", None)
        if isinstance(in_body, bool) or not isinstance(in_body, int | float | None):
            in_body = "not a number"
        given = (
            ("x-pacelane-floor", headers.get("x-pacelane-floor")),
            ("throughput_floor", in_body),
            ("model", suffix),
        )
        floors = [parse_floor(str(value), name) for name, value in given if value is not None]
        self.floor = floors[0] if floors else None
        if self.floor and self.key and self.key.max_floor is not None:
            self.floor = min(self.floor, self.key.max_floor)
        self._read_pausing(headers)
        self._read_priority(headers, body)
        self.headers = {name: headers[name] for name in FORWARDED if HEADER_VALUE.fullmatch(headers.get(name, ""))}
        self.headers["x-request-id"] = self.record.id

    def _read_priority(self, headers: Mapping[str, str], body: fields.Body) -> None:
        if is_flex := fields.field(body, "service_tier") == "flex":  # OpenAI's word for work that can wait
            del body["service_tier"]  # it is honoured here, and a lane may refuse it
        ceiling = PRIORITIES[self.key.priority] if self.key and self.key.priority else None
        if (asked := headers.get("x-pacelane-priority")) is None:
            self.priority = Priority.LOW if is_flex else ceiling
        elif (priority := PRIORITIES.get(asked.lower())) is None:
            raise invalid("x-pacelane-priority must be high, normal or low.", "x-pacelane-priority")
        else:
            self.priority = priority if ceiling is None else min(priority, ceiling)

    def _read_pausing(self, headers: Mapping[str, str]) -> None:
        if (seconds := headers.get(START_WITHIN)) is not None:
            if not NUMBER.fullmatch(seconds.strip()) or not 0 < float(seconds) < math.inf:
                raise invalid(f"{START_WITHIN} must be a finite number of seconds, more than 0.", START_WITHIN)
            self.start_within = float(seconds)
        if (pause := headers.get(PAUSE, "auto").strip().lower()) not in ("auto", "never"):
            raise invalid(f"{PAUSE} must be auto or never.", PAUSE)
        self.pausable = pause == "auto"


def may_use(key: models.Key | None, route: str, names: Mapping[str, str]) -> bool:
    """Whether the key may use the route. `names` resolves the spellings of a discovered model."""
    return key is None or key.routes is None or any(names.get(name) == route for name in key.routes)


def parse_floor(text: str, where: str) -> float:
    if not NUMBER.fullmatch(text.strip()) or not math.isfinite(floor := float(text)):
        raise invalid(f"The floor in `{where}` must be a finite number of tokens a second, 0 or more.", where)
    return floor


def split_suffix(model: str, names: Collection[str]) -> tuple[str, str | None]:
    """Splits `drafter@40` into a name and a floor, unless it is a name as it stands."""
    name, at, suffix = model.rpartition("@")
    return (name, suffix) if at and model not in names and name in names else (model, None)
