"""The rig of `pacelane demo`: twelve V100s on three NVLink boards, and a second host with six more cards.

It follows a legal drafting rig that its owner described in public. The floor of 40 and the speeds of one stream on
Gemma (113), on the 122B (50) and on a dense model (20 to 28) are the owner's. The other speeds, the curves, the GPU
readings and much of the placement are assumptions.
"""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import cycle, islice
from typing import NamedTuple

from gateway.config.models import Config
from gateway.simulator.agent import Agent, Card
from gateway.simulator.curve import Curve
from gateway.simulator.device import Device
from gateway.simulator.engine import Engine
from gateway.simulator.faults import Fault
from gateway.simulator.settings import Json

LABEL = "Simulated: the engines, GPUs and traffic on this rig are not real"
MORTAL = "draft-b"  # the lane that dies and returns
ANALYSE = "Analyse"  # a task with this word is one for the reasoner

_CONTEXT = 32768
_PROSE = "This is a simulated answer. No model wrote it, but it came through the real gateway at its lane's pace."


def _prose(body: Json) -> str:
    """As long as the prompt asks. It is the same on every lane, so that one can finish another's answer."""
    asked = re.search(r"about (\d{1,4}) words", json.dumps(body.get("messages")))
    return " ".join(islice(cycle(_PROSE.split()), int(asked[1]) if asked else 3 * len(_PROSE.split())))


def _choice(body: Json) -> str:
    return json.dumps({"route": "reasoner" if ANALYSE in json.dumps(body.get("messages")) else "drafter"})


class Lane(NamedTuple):
    host: str
    gpus: list[int]
    model: str
    decode: float  # tokens/s of one stream
    prefill: float
    slots: int
    experts: tuple[int, int] | None = None
    answer: str | Callable[[Json], str] = _prose

    @property
    def curve(self) -> Curve:
        # In published tables, four streams take a mixture 2 to 2.5 times as long a step, and a dense model 1.1 to 1.4.
        return Curve({1: self.decode, 4: self.decode / (2.1 if self.experts else 1.3)}, self.prefill, context_cost=1e-7)


_DRAFTER, _GEMMA = "Qwen3.6-35B-A3B", "Gemma-4-26B-A4B"
LANES = {
    "draft-a": Lane("volta", [4, 5], _DRAFTER, 95, 1800, 6, (256, 8)),
    "draft-b": Lane("volta", [6, 7], _DRAFTER, 95, 1800, 6, (256, 8)),
    "draft-c": Lane("ampere", [0, 1], _DRAFTER, 108, 2600, 6, (256, 8)),
    "reason": Lane("volta", [0, 1, 2, 3], "Qwen3.5-122B-A10B", 50, 900, 3, (256, 8)),
    "review": Lane("volta", [10, 11], _GEMMA, 113, 2000, 6, (128, 8)),
    "gate": Lane("volta", [8, 9], _GEMMA, 113, 2000, 6, (128, 8), "PASS"),
    "router": Lane("volta", [9], "Qwen3.5-2B", 160, 9000, 6, None, _choice),
    "dense": Lane("ampere", [4, 5], "Qwen3.5-27B", 26, 700, 3),
}
CARDS = {
    "volta": [("V100-SXM2-32GB", 32)] * 12,
    "ampere": [("RTX 3090", 24)] * 4 + [("V100-PCIE-32GB", 32)] * 2,
}
NVLINK = {"volta": [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]}
ROUTES = {
    "auto": {
        "dispatch": {
            "ask": "router",
            "choices": {"drafter": "Drafting and editing", "reasoner": "Reasoning in several steps"},
            "default": "drafter",
        }
    },
    "reviewed": {
        "steps": [
            {"route": "gate", "prompt": "Is this in scope? {input}", "require": "^PASS"},
            {"name": "draft", "route": "auto"},
            {"route": "reviewer", "prompt": "Find the weak points, in about 160 words: {draft}"},
        ]
    },
    "drafter": {"lanes": ["draft-a", "draft-b", "draft-c"], "floor": 40},
    "reasoner": {"lanes": ["reason"], "floor": 40},
    "reviewer": {"lanes": ["review"], "floor": 40},
    "archive": {"lanes": ["review"], "priority": "low"},  # batch work, in the room that the reviewer's users leave
    "gate": {"lanes": ["gate"]},
    "router": {"lanes": ["router"]},
    "dense": {"lanes": ["dense"], "floor": 12},
}


class Rig(NamedTuple):
    config: Config
    engines: dict[str, Engine]

    async def outage(self, down: float, loading: float) -> AsyncIterator[str]:
        """Kills a lane in the middle of an answer, and starts it again as its supervisor would. Yields the news."""
        engine = self.engines[MORTAL]
        while not any(16 < len(job.token_times) < job.length / 2 for job in engine.batch.running):
            await asyncio.sleep(0.1)
        await engine.kill()
        engine.unload()
        yield f"{MORTAL} is killed in the middle of an answer; other lanes finish its streams"
        await asyncio.sleep(down)
        engine.fault = Fault("loading")
        await engine.start()
        await asyncio.sleep(loading)
        engine.fault = None
        yield f"{MORTAL} has loaded its model again"

    async def tidy(self) -> None:
        """Engines remember whole requests, for tests to look at. Over hours that would be gigabytes."""
        while True:
            await asyncio.sleep(10)
            for engine in self.engines.values():
                engine.requests.clear()
                engine.probes.clear()


@asynccontextmanager
async def start() -> AsyncIterator[Rig]:
    """Runs the engines and agents on loopback, and gives the config that describes them."""
    async with AsyncExitStack() as stack:
        engines = {name: await stack.enter_async_context(engine) for name, engine in _engines().items()}
        hosts = {}
        for host in CARDS:
            agent = await stack.enter_async_context(Agent(_cards(host, engines)))
            hosts[host] = {"nvlink": NVLINK.get(host, []), "agent": agent.url}
        lanes = {name: _lane_settings(lane, engines[name].url) for name, lane in LANES.items()}
        # Nothing here is worth finishing after Ctrl-C.
        config = {"hosts": hosts, "lanes": lanes, "routes": ROUTES, "timeouts": {"shutdown": 0}}
        yield Rig(Config.model_validate(config), engines)


def _engines() -> dict[str, Engine]:
    devices = {name: Device() for name in LANES}
    devices["router"] = devices["gate"]  # they share a GPU
    return {
        name: Engine(
            model=lane.model,
            slots=lane.slots,
            context=_CONTEXT,
            curve=lane.curve,
            device=devices[name],
            answer=lane.answer,
            jitter=0.03,
        )
        for name, lane in LANES.items()
    }


def _cards(host: str, engines: dict[str, Engine]) -> dict[int, Card]:
    def users(index: int) -> list[Engine]:
        return [engines[name] for name, lane in LANES.items() if lane.host == host and index in lane.gpus]

    return {index: Card(name, size, users(index)) for index, (name, size) in enumerate(CARDS[host])}


def _lane_settings(lane: Lane, url: str) -> Json:
    return {
        "url": url,
        "model": lane.model,
        "host": lane.host,
        "gpus": lane.gpus,
        "quantization": "Q8_0",
        "experts": lane.experts and {"total": lane.experts[0], "active": lane.experts[1]},
        "speed": {"decode": lane.decode, "prefill": lane.prefill},
    }
