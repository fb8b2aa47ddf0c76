"""A simulated `pacelane agent`. Its readings are made up, and follow the load on the engines."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
from aiohttp import web

from gateway.hardware.readings import PATH, Reading, Report
from gateway.simulator.engine import Engine

_IDLE_WATTS, _BUSY_WATTS = 45, 230
_COOL, _HOT = 36, 74  # °C
_WARMING = 20  # seconds in which a card covers most of the way to the temperature of its load


@dataclass
class Card:
    name: str
    memory_gib: int
    engines: Sequence[Engine] = ()
    energy: float = 0  # J
    temperature: float = _COOL

    def read(self, index: int, elapsed: float) -> Reading:
        streams = sum(engine.active for engine in self.engines)
        busy = min(0.55 + 0.1 * streams + random.uniform(0, 0.08), 1) if streams else 0
        power = _IDLE_WATTS + (_BUSY_WATTS - _IDLE_WATTS) * busy
        self.energy += power * elapsed
        self.temperature += (_COOL + (_HOT - _COOL) * busy - self.temperature) * min(elapsed / _WARMING, 1)
        total = self.memory_gib * 2**30
        used = 0.8 if any(engine.loaded for engine in self.engines) else 0.01
        return Reading(
            index,
            name=self.name,
            memory_total=total,
            memory_used=int(total * used),
            utilization=busy,
            power=power,
            energy=self.energy,
            temperature=self.temperature,
        )


class Agent:
    def __init__(self, cards: Mapping[int, Card]) -> None:
        self.url = ""
        self._cards = cards
        self._started_at, self._read_at = time.time(), time.monotonic()
        app = web.Application()
        app.router.add_get(PATH, self._report)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def __aenter__(self) -> "Agent":
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._runner.cleanup()

    async def _report(self, request: web.Request) -> web.Response:
        before, self._read_at = self._read_at, time.monotonic()
        readings = tuple(card.read(index, self._read_at - before) for index, card in self._cards.items())
        report = Report(readings, self._started_at, "simulated")
        return web.Response(body=msgspec.json.encode(report), content_type="application/json")
