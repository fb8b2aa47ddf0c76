"""Finds the experts of models whose engine does not report them, which of the supported ones only Ollama does.

The others say where each model's file is. The host's agent reads it, or the gateway does if it is on that machine.
"""

import asyncio
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from gateway.config import models
from gateway.config.addresses import port_of
from gateway.domain import Kind, State
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.engines.watcher import Watcher
from gateway.hardware.agent import mixtures
from gateway.hardware.agent.processes import is_this_machine
from gateway.hardware.launches import PATH, Answer, Launch, Question
from gateway.runtime.hosts import agent_address

TIMEOUT = 10  # seconds; a dense model's header is read to its end, and a router may have many


class ExpertFinder:
    """Asks once for each model of one server, and again when the server has restarted or its host has changed."""

    def __init__(self, watcher: Watcher, host: Callable[[], models.Host | None]) -> None:
        self._watcher, self._host = watcher, host
        self._answered: object = None  # the circumstances of the last answer
        self._one_at_a_time = asyncio.Lock()

    async def watch(self) -> None:
        while True:
            await self._watcher.surveyed.wait()
            self._watcher.surveyed.clear()
            await self.find()

    async def find(self) -> None:
        async with self._one_at_a_time:
            watcher, host = self._watcher, self._host()
            launches = tuple(dict.fromkeys(watcher.engine.launches.values()))
            circumstances = launches, watcher.starts, host
            if not launches or watcher.state is not State.UP or circumstances == self._answered:
                return
            if answer := await self._ask(launches, host):
                self._answered = circumstances
                watcher.take_mixtures(dict(zip(launches, answer.mixtures, strict=False)))

    async def _ask(self, launches: tuple[Launch, ...], host: models.Host | None) -> Answer | None:
        """None if it is worth asking again."""
        address = self._watcher.address
        question = Question(self._watcher.engine.name, port_of(address.url), launches)
        if host and host.agent:
            return await _ask_agent(host, question)
        if is_this_machine(address.pod or urlsplit(address.url).hostname or ""):
            return await asyncio.to_thread(mixtures.answer, question)
        return Answer(())


async def _ask_agent(host: models.Host, question: Question) -> Answer | None:
    connection = Connection(*agent_address(host))
    try:
        return msgspec.convert(await connection.json(PATH, question, TIMEOUT), Answer)
    except msgspec.ValidationError:
        return Answer(())
    except Fault as fault:
        return Answer(()) if fault.kind is Kind.UNSUPPORTED else None  # an older agent has no such page
    finally:
        await connection.close()
