"""When the memory for bodies or the connections run out, the least important request gives way."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from gateway.http import listener, overload
from gateway.simulator import Fault
from tests.harness import CHAT, until, user

pytestmark = pytest.mark.virtual_clock

KEYS = {
    "ops": {"key": "ops", "admin": True},
    "night": {"key": "night", "priority": "low"},
    "day": {"key": "day"},
}
# Each way to say that a request is batch work: its route and headers.
BATCH = {
    "key": ("chat", {"authorization": "Bearer night"}),
    "header": ("chat", {"authorization": "Bearer day", "x-pacelane-priority": "low"}),
    "route": ("batch", {"authorization": "Bearer day"}),
    "step": ("steps", {"authorization": "Bearer day"}),
}
PERSON = ("chat", {})
URGENT = ("urgent", {})
BODY_BYTES = 10_000
ROOM, ROOM_FOR_BATCH = 8, 7  # requests


class Office:
    """A gateway with room for few requests, whose lane holds on to those that it has until it is let go."""

    def __init__(self, gateway, engine):
        self.gateway, self.engine = gateway, engine

    async def send(self, route, headers, size=BODY_BYTES):
        """Returns the request's task, once the request is running, waiting or refused."""
        body = json.dumps({"model": route, "messages": [user("Hi")]}).encode().ljust(size)
        request = asyncio.create_task(self.gateway.post(CHAT, body, headers))
        await asyncio.sleep(overload.BRIEF_SECONDS + 0.5)
        return request

    async def fill(self, who, count):
        return [await self.send(*who) for _ in range(count)]

    async def outcomes(self, requests):
        self.engine.fault.release()
        return [reply.code or reply.status for reply in await asyncio.gather(*requests)]


@pytest.fixture(params=["memory", "connections"])
def office(request, engines, configure, monkeypatch):
    limits = {}
    if request.param == "memory":
        limits = {"max_body_bytes": 3 * BODY_BYTES, "max_held_bytes": ROOM * BODY_BYTES}
    else:
        for module in (overload, listener):
            monkeypatch.setattr(module, "most_connections", lambda: ROOM + 1)

    @asynccontextmanager
    async def opened(slots=1):
        engine = await engines(slots=slots, fault=Fault("pause", after=1))
        routes = {
            "chat": {"lanes": ["a"]},
            "batch": {"lanes": ["a"], "priority": "low"},
            "urgent": {"lanes": ["a"], "priority": "high"},
            "steps": {"steps": [{"route": "batch"}, {"route": "batch"}]},
        }
        config = {"lanes": {"a": engine}, "routes": routes, "keys": KEYS, "limits": limits}
        made = Office(await configure(config | {"timeouts": {"idle": 600}}), engine)
        yield made
        await made.gateway.until_status(lambda now: now["process"]["held"] == 0)

    return opened


@pytest.mark.parametrize("way", BATCH)
async def test_the_newest_batch_work_makes_room_for_people(office, way):
    async with office() as busy:
        batch = await busy.fill(BATCH[way], ROOM_FOR_BATCH + 1)
        assert (await batch[-1]).code == "queue_full"
        people = await busy.fill(PERSON, 3)
        assert (await busy.gateway.get("/healthz")).status == 200
        assert await busy.outcomes(people + batch) == [200] * ROOM + ["queue_full"] * 3
        assert batch[-2].result().headers["retry-after"]


@pytest.mark.parametrize("way", BATCH)
async def test_no_person_is_turned_out_for_batch_work(office, way):
    async with office() as busy:
        people = await busy.fill(PERSON, ROOM)
        batch = await busy.fill(BATCH[way], 2)
        assert await busy.outcomes(people + batch) == [200] * ROOM + ["queue_full"] * 2


async def test_a_routes_high_priority_makes_room_among_people(office):
    async with office() as busy:
        people = await busy.fill(PERSON, ROOM)
        urgent = await busy.send(*URGENT)
        assert await busy.outcomes([urgent, *people]) == [200] * ROOM + ["queue_full"]


async def test_among_equals_the_key_with_most_gives_way(office):
    async with office() as busy:
        night = await busy.fill(BATCH["key"], ROOM_FOR_BATCH)
        day = await busy.send(*BATCH["header"])
        assert await busy.outcomes([day, *night]) == [200] * ROOM_FOR_BATCH + ["queue_full"]


async def test_batch_work_that_is_all_running_leaves_room_for_a_person(office):
    async with office(slots=2 * ROOM) as busy:
        batch = await busy.fill(BATCH["route"], ROOM)
        person = await busy.send(*PERSON)
        assert await busy.outcomes([person, *batch]) == [200] * ROOM + ["queue_full"]


@pytest.mark.parametrize("office", ["memory"], indirect=True)
async def test_a_large_body_displaces_as_many_as_it_needs_and_no_more(office):
    async with office() as busy:
        batch = await busy.fill(BATCH["route"], ROOM_FOR_BATCH)
        person = await busy.send(*PERSON, size=3 * BODY_BYTES)
        await until(lambda: sum(each.done() for each in batch) == 2)
        assert await busy.outcomes([person, *batch]) == [200] * 6 + ["queue_full"] * 2
