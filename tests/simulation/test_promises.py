"""The judge can convict. Each test keeps something from the gateway, and judges it as if it had been told."""

import asyncio
from dataclasses import replace

import pytest

from tests.simulation import promises
from tests.simulation.clients import Clients
from tests.simulation.invariants import breaches
from tests.simulation.scenario import Lane, Layout, Mishap, Scenario, Server
from tests.simulation.traffic import Request
from tests.simulation.world import play

SERVER = Server("a", "vllm", gpu=0, room=None, load_seconds=0)
ROUTE = {"lanes": ["a"], "fallback": [], "floor": 0, "below_floor": "serve", "late": "serve", "max_wait": 60}


def scenario_of(*requests, slots=1, mishaps=(), max_wait=60):
    lane = Lane("a", SERVER, "m", slots, exclusive=False, sparse=False, decode=20, prefill=1000, declared=True)
    layout = Layout({"a": "a"}, {"a": {}}, {"one": ROUTE | {"max_wait": max_wait}})
    numbered = [Request(number, route="one", **fields) for number, fields in enumerate(requests)]
    return Scenario(0, "made by hand", [lane], {"people": {}}, layout, numbered, list(mishaps), 1, 0)


def mishap(kind, at, seconds):
    return Mishap(at, kind, "a", seconds, after=0, slowdown=1.3, layout=None)


def broken(scenario, told=None):
    """The names of the checks that fail. `told` has, by number, how requests differ in what the gateway gets."""
    sent = [replace(request, **(told or {}).get(request.number, {})) for request in scenario.requests]
    history = play(replace(scenario, requests=sent))
    for exchange in history.exchanges:
        exchange.request = scenario.requests[exchange.request.number]
    return {breach.partition(":")[0] for breach in breaches(history)}


JOB = {"at": 0, "priority": "low", "tokens": 200}
CASES = {
    "floors_hold": (
        # A mishap excuses nothing once the lane has recovered.
        scenario_of(*[{"at": 30, "floor": 17, "tokens": 40}] * 3, slots=4, mishaps=[mishap("kill", 0, 1)]),
        {number: {"floor": 0} for number in range(3)},
    ),
    "start_targets_are_met_where_they_can_be": (
        scenario_of(JOB, {"at": 2, "start_within": 2}),
        {0: {"pause": "never"}},
    ),
    "nobody_waits_for_less_important_work": (
        scenario_of(JOB, {"at": 1}, max_wait=10),
        {0: {"pause": "never"}},
    ),
    "nobody_overtakes_a_higher_priority": (
        scenario_of({"at": 0, "tokens": 20}, {"at": 0.1}, {"at": 0.2, "priority": "high"}),
        {2: {"priority": "normal"}},
    ),
    "floors_are_defended_on_a_slowed_lane": (
        scenario_of(
            *[JOB] * 3, {"at": 1, "floor": 9, "tokens": 150}, slots=4, mishaps=[mishap("slow", at=1.5, seconds=30)]
        ),
        {3: {"floor": 0}},
    ),
}


@pytest.mark.parametrize("promise", CASES)
def test_a_promise_is_broken_only_by_a_gateway_that_is_not_told(promise):
    scenario, told = CASES[promise]
    assert broken(scenario) == set()
    assert promise in broken(scenario, told)


def test_a_request_that_is_kept_back_is_missed(monkeypatch):
    send = Clients.send

    async def send_late(clients, exchange):
        await asyncio.sleep(40)
        await send(clients, exchange)

    monkeypatch.setattr(Clients, "send", send_late)
    expected = (promises.nobody_waits_beside_an_idle_lane, promises.low_priority_gets_a_tenth_of_the_time)
    assert broken(scenario_of(JOB | {"tokens": 8})) == {promise.__name__ for promise in expected}
