"""Watches one server: what it is, whether it is up, and which models it has."""

import asyncio
import copy
import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from gateway.config.models import Config, Lane
from gateway.core.fleet.server import ServerReport
from gateway.domain import Facts, Kind, State
from gateway.engines.connection import REFUSED, Connection, changed_at
from gateway.engines.faults import Fault
from gateway.engines.ik_llama import IkLlama, is_ik_llama
from gateway.engines.koboldcpp import KoboldCpp
from gateway.engines.llama_swap import LlamaSwap
from gateway.engines.llamacpp import LlamaCpp
from gateway.engines.lm_studio import LmStudio
from gateway.engines.ollama import Ollama
from gateway.engines.openai import ASLEEP, Engine
from gateway.engines.sglang import Sglang
from gateway.engines.vllm import Vllm
from gateway.engines.whisper_cpp import NOT_FOUND, WhisperCpp
from gateway.hardware.launches import Launch, Mixture

log = logging.getLogger("pacelane")

ENGINES: dict[str, type[Engine]] = {engine.name: engine for engine in (LlamaCpp, Ollama, Vllm, Engine)}
# By `owned_by`. koboldcpp, TabbyAPI and Pacelane have pages by which Ollama and llama.cpp are otherwise known.
OWNERS: dict[str, type[Engine]] = {
    "llamacpp": LlamaCpp,
    "vllm": Vllm,
    "sglang": Sglang,
    "llama-swap": LlamaSwap,
    "organization_owner": LmStudio,
    "koboldcpp": KoboldCpp,
    "tabbyAPI": Engine,
    "pacelane": Engine,
}
NO_POD = ""  # while a name that is to be discovered has had no address
FAILING_TO_BE_DOWN = 1.5  # seconds for which checks must get errors, since going down refuses the whole queue
INTERVAL, INTERVAL_WHEN_OUT = 5, 0.5  # seconds between health checks


class Address(NamedTuple):
    """Lanes that agree on all of this share a Watcher."""

    url: str
    engine: str | None
    api_key: str | None
    ca_file: str | None
    connect_timeout: float
    ca_changed: float = 0  # so that a reload takes up a new certificate at the same path
    pod: str | None = None  # with `discover`: the address to call in place of the URL's host

    @classmethod
    def of(cls, lane: Lane, config: Config, pod: str | None = None) -> "Address":
        key = lane.api_key.get_secret_value() if lane.api_key else None
        timeout = config.timeouts_of(lane).connect
        return cls(lane.url, lane.engine, key, lane.ca_file, timeout, changed_at(lane.ca_file), pod)

    def same_process(self, other: "Address") -> bool:
        return (self.url, self.engine, self.pod) == (other.url, other.engine, other.pod)


class Watcher:
    def __init__(
        self, address: Address, number: int = 0, on_change: Callable[[ServerReport], None] = lambda _: None
    ) -> None:
        self.address, self.id = address, number
        self.connection = Connection(
            address.url, address.api_key, address.ca_file, address.connect_timeout, address.pod
        )
        self.engine = ENGINES[address.engine or "openai"](self.connection)
        self.state, self.detail = State.LOADING, "not probed yet"
        self.models: list[Facts] = []  # the last known, which outlive an outage
        self.checked = asyncio.Event()
        self.surveyed = asyncio.Event()  # set at each good check, for whoever finds its experts to clear
        self._mixtures: dict[Launch, Mixture] = {}
        self.starts = 0  # how often it has come up
        self.identified = address.engine is not None
        self._failing_since: float | None = None  # while checks fail and the server still counts as up
        self._responsive = True  # False while checks time out on an engine that would answer them if it ran
        self._on_change = on_change
        self._asked = asyncio.Event()
        self._jitter = random.Random(number)

    @property
    def report(self) -> ServerReport:
        traits, models, pod = (
            self.engine.traits,
            tuple(map(self._with_experts, self.models)),
            self.address.pod or NO_POD,
        )
        state, detail, starts = self.state, self.detail, self.starts
        return ServerReport(self.id, state, detail, traits, self.identified, models, starts, pod, self._responsive)

    def inherit(self, other: "Watcher") -> None:
        """Starts from what is known of the same process under other settings."""
        self.engine = copy.copy(other.engine)
        self.engine.attach(self.connection)
        self.state, self.detail, self.models, self.starts = other.state, other.detail, other.models, other.starts
        self.identified, self._mixtures = other.identified, other._mixtures

    def take_mixtures(self, mixtures: dict[Launch, Mixture]) -> None:
        """Adds to its report what has been read from its models' files."""
        before, self._mixtures = self.report, mixtures
        if self.report != before:
            self._on_change(self.report)

    def _with_experts(self, facts: Facts) -> Facts:
        mixture = self._mixtures.get(self.engine.launches.get(facts.model, Launch()))
        return replace(facts, experts=mixture.experts, offloaded=mixture.offloaded) if mixture else facts

    async def close_when_idle(self) -> None:
        try:
            await asyncio.sleep(1)  # for a request that has its lease and has not connected yet
            while self.connection.in_use:
                await asyncio.sleep(1)
        finally:
            await self.connection.close()

    async def watch(self) -> None:
        pause = INTERVAL_WHEN_OUT
        while True:
            self._asked.clear()
            await self.check()
            # Fast after a change, slower while nothing happens; jittered so that a fleet is not asked in step.
            sound = self.state is State.UP and self._responsive and not self._failing_since
            pause = INTERVAL if sound else min(pause * 1.1, 2) if pause < INTERVAL else INTERVAL_WHEN_OUT
            with suppress(TimeoutError):
                async with asyncio.timeout(pause * self._jitter.uniform(0.8, 1)):
                    await self._asked.wait()
                await asyncio.sleep(0.05)  # many requests may ask at once

    def check_soon(self) -> None:
        self._asked.set()

    async def check(self) -> None:
        now, since, self._failing_since = time.monotonic(), self._failing_since, None
        responsive = True
        try:
            if self.state is not State.UP:
                await self._identify()
            self._set(State.UP, "", await self.engine.survey())
            self.surveyed.set()
        except Fault as fault:
            responsive = fault.kind is not Kind.TIMEOUT or not self.engine.serves_pages_while_busy
            if fault.kind in (Kind.BUSY, Kind.LOCAL):
                # Neither says whether the server is up.
                self._set(self.state, "" if self.state is State.UP else fault.summary)
            elif fault.kind is Kind.LOADING:
                self._set(State.LOADING, "")
            elif fault.kind is Kind.UNSUPPORTED and self.engine.name == "openai":
                self._set(State.UP, "", [])  # it has no model list, so only lanes that name their model work
            elif self.state is not State.UP or fault.summary in (REFUSED, ASLEEP):
                self._set(State.DOWN, fault.summary)
            elif fault.kind is not Kind.TIMEOUT:  # a busy engine can be slow to answer
                self._failing_since = since or now
                if now - self._failing_since >= FAILING_TO_BE_DOWN:
                    self._set(State.DOWN, fault.summary)
        except Exception:  # if checking ended here, the lane would never be heard of again
            self._set(State.DOWN, f"its answers are not those of {self.engine.name}; check `url` and `engine`")
        if responsive != self._responsive:
            self._responsive = responsive
            self._on_change(self.report)
        self.checked.set()

    def note_failure(self, kind: Kind, summary: str) -> None:
        """A real request can show the server to be out, which is news sooner than a check would bring it."""
        if kind is Kind.UNREACHABLE:
            self._set(State.DOWN, summary)
        elif kind is Kind.LOADING:
            self._set(State.LOADING, "")
        if kind in (Kind.UNREACHABLE, Kind.LOADING, Kind.BROKEN, Kind.TIMEOUT, Kind.ERROR):
            self.check_soon()

    async def _identify(self) -> None:
        """A lane's `engine` is taken at its word, but may still turn out to be one of that engine's variants."""
        kind = ENGINES[self.address.engine] if self.address.engine else await self._detect()
        if kind is LlamaCpp and is_ik_llama(await self.engine.optional_page("/props")):
            kind = IkLlama
        elif self.address.engine == Engine.name and (owner := await self._by_owner()) and owner.name == Engine.name:
            kind = owner
        if type(self.engine) is not kind:
            self.engine = kind(self.connection)
        self.identified = True

    async def _detect(self) -> type[Engine]:
        if kind := await self._by_owner():
            return kind
        if "version" in await self.engine.optional_page("/api/version"):
            return Ollama
        return LlamaCpp if "build_info" in await self.engine.optional_page("/props") else Engine

    async def _by_owner(self) -> type[Engine] | None:
        try:
            owners = [card.get("owned_by") for card in (await self.connection.json("/v1/models")).get("data") or ()]
        except Fault as fault:
            if fault.kind is not Kind.UNSUPPORTED:
                raise
            return WhisperCpp if fault.text.startswith(NOT_FOUND) else None
        return next((OWNERS[owner] for owner in owners if owner in OWNERS), None)

    def _set(self, state: State, detail: str, models: list[Facts] | None = None) -> None:
        models = self.models if models is None else models
        if (state, detail, models) == (self.state, self.detail, self.models):
            return
        if state is not self.state:
            self.starts += state is State.UP
            if state is State.DOWN:
                self.engine.forget()
            level = logging.WARNING if state is State.DOWN else logging.INFO
            where = f"{self.connection.url} at {self.address.pod}" if self.address.pod else self.connection.url
            log.log(level, "%s is %s%s", where, state, f": {detail}" if detail else "")
        self.state, self.detail, self.models = state, detail, models
        self._on_change(self.report)
