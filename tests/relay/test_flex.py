"""`service_tier: flex`, OpenAI's word for work that can wait, asks for low priority."""

import asyncio

import pytest

from gateway.simulator import words
from tests.relay.pausing import HIGH, LONG, WORK, attempts, interrupt, lane_of, one_slot, until_written
from tests.relay.test_continuation import CONTINUING
from tests.relay.test_pausing import body_for
from tests.simulation.clients import PATHS, Exchange

pytestmark = pytest.mark.virtual_clock

APIS = ["chat", "completions", "responses"]


async def ask(gateway, api, tier, prompt=f"{WORK} [[tokens=40]]", headers=None):
    body = {"model": "chat", "service_tier": tier} | body_for(api, prompt)
    return await gateway.post(PATHS.get(api, f"/v1/{api}"), body, headers)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("tier", "headers", "priority", "forwarded"),
    [
        ("flex", None, "low", False),
        ("flex", HIGH, "high", False),
        ("auto", None, "normal", True),
        ("priority", None, "normal", True),
        (["flex"], None, "normal", True),
    ],
)
async def test_only_flex_is_read_and_kept_from_the_lane(engines, front, api, tier, headers, priority, forwarded):
    gateway = await front(engine := await engines())
    reply = await ask(gateway, api, tier, headers=headers)
    assert (reply.status, (await gateway.record(reply))["priority"]) == (200, priority)
    assert ["service_tier" in each.body for each in attempts(engine)] == [forwarded]


async def test_it_lowers_the_priority_of_a_key_and_of_a_route(engines, serve):
    config = {
        "lanes": {"a": await engines()},
        "routes": {"chat": {"lanes": ["a"], "priority": "high"}},
        "keys": {"ops": {"key": "ops", "admin": True}, "desk": {"key": "desk", "priority": "high"}},
    }
    gateway = await serve(config, headers={"authorization": "Bearer ops"})
    for key in config["keys"]:
        reply = await ask(gateway, "chat", "flex", headers={"authorization": f"Bearer {key}"})
        assert (await gateway.record(reply))["priority"] == "low"


@pytest.mark.parametrize("dialect", CONTINUING)
@pytest.mark.parametrize("api", APIS)
async def test_it_gives_way_to_a_person_and_ends_whole(engines, front, api, dialect):
    engine = await one_slot(engines, dialect=dialect)
    gateway = await front(lane_of(engine))
    if api == "completions":  # which is paused only before its first token
        work = asyncio.create_task(ask(gateway, api, "flex", f"{WORK} [[tokens=40]]{LONG}"))
        await asyncio.sleep(2)
    else:
        work = asyncio.create_task(ask(gateway, api, "flex"))
        await until_written(engine, 4)
    await interrupt(gateway)
    exchange = Exchange(type("Request", (), {"api": api}), began=0, reply=await work)
    assert (exchange.outcome, exchange.text) == ("whole", words(40))
    record = await gateway.record(exchange.reply)
    assert (record["priority"], [each["outcome"] for each in record["attempts"]]) == ("low", ["paused", "ok"])
    assert not any("service_tier" in each.body for each in engine.requests)
