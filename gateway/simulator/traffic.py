"""The demo's clients. Each waits for its answer before it asks again, so the load is bounded."""

import asyncio
import random
from contextlib import suppress
from typing import NamedTuple

import aiohttp

from gateway.simulator.settings import Json
from gateway.simulator.volta import ANALYSE

_FILLER = "the parties agree that notice under this clause must be given in writing within thirty days of any breach"


class Habit(NamedTuple):
    clients: int
    model: str
    task: str
    prompt: tuple[int, int]  # the least and most words
    answer: tuple[int, int]
    pause: float  # the mean of the seconds between an answer and the next request
    start_within: float | None = None


# A little more than the drafters and the reasoner can serve at their floors, so that some requests wait.
HABITS = (
    Habit(6, "drafter", "Draft a clause", (100, 900), (250, 600), 1.0, start_within=10),
    Habit(1, "drafter", "Summarise this contract", (2500, 4000), (200, 350), 4.0),
    Habit(1, "drafter@60", "Reword this sentence", (30, 120), (80, 200), 6.0),
    Habit(1, "auto", "Draft a letter", (100, 600), (200, 400), 2.0),
    Habit(1, "auto", f"{ANALYSE} this dispute", (200, 700), (120, 260), 4.0),
    Habit(1, "reasoner", "Compare these terms", (200, 900), (120, 260), 4.0),
    Habit(2, "reviewed", "Draft an indemnity", (100, 500), (120, 260), 1.0),
    Habit(2, "reviewer", "Check this brief", (300, 1500), (250, 500), 2.5, start_within=3),
    Habit(2, "archive", "Index this old case", (100, 400), (600, 1000), 0.2),
    Habit(2, "dense", "Translate this notice", (80, 400), (80, 240), 3.0),
)


async def run(url: str) -> None:
    """Sends requests to the gateway at `url` until cancelled."""
    async with aiohttp.ClientSession(url) as session, asyncio.TaskGroup() as clients:
        for seed, habit in enumerate(each for each in HABITS for _ in range(each.clients)):
            clients.create_task(_client(session, habit, random.Random(seed)))


async def _client(session: aiohttp.ClientSession, habit: Habit, chance: random.Random) -> None:
    await asyncio.sleep(chance.uniform(0, habit.pause))
    headers = {"x-pacelane-start-within": str(habit.start_within)} if habit.start_within else {}
    while True:
        # A visitor may drain every lane of a route, and the gateway stops before its clients do.
        with suppress(aiohttp.ClientError, TimeoutError):
            async with session.post("/v1/chat/completions", json=_request(habit, chance), headers=headers) as response:
                async for _ in response.content.iter_any():
                    pass
        await asyncio.sleep(habit.pause * chance.uniform(0.3, 1.7))


def document(chance: random.Random, words: tuple[int, int]) -> str:
    return " ".join(chance.choices(_FILLER.split(), k=chance.randint(*words)))


def _request(habit: Habit, chance: random.Random) -> Json:
    text = document(chance, habit.prompt)
    prompt = f"{habit.task}, in about {chance.randint(*habit.answer)} words: {text}"
    return {"model": habit.model, "messages": [{"role": "user", "content": prompt}], "stream": True}
