"""llama-swap's peers, and the names that its active profile pins to other models."""

import pytest

from gateway.domain import Api
from gateway.engines.watcher import Address, Watcher
from tests.engines.test_servers import asked, listing, page, props

pytestmark = pytest.mark.virtual_clock


def card(name, kind, **own):
    return {"id": name, "status": {"value": "unloaded"}, "meta": {"llamaswap": {"type": kind, **own}}}


CARDS = (card("a", "model"), card("b", "model", aliases=["bee"]), card("far/c", "peer"), card("coder", "profile"))


@pytest.fixture
async def survey(engines):
    """`await survey(running, pins)` gives the scripted server, its models' facts by name, and the gateway's engine."""

    async def run(running, pins, status=200):
        profiles = {"active": "day", "profiles": [{"id": "night", "pins": {"a": "b"}}, {"id": "day", "pins": pins}]}
        scripts = listing("llama-swap", *CARDS) | props(2, 1024) | {"/api/profiles": page(profiles, status)}
        scripts["/running"] = page({"running": [{"model": model, "state": "ready"} for model in running]})
        engine = await engines(dialect="openai", scripts=scripts)
        server = Watcher(Address(engine.url, None, None, None, 3))
        await server.check()
        await server.connection.close()
        return engine, {facts.model: facts for facts in server.models}, server.engine

    return run


async def test_a_peer_needs_no_load_nor_does_a_name_that_is_pinned_to_one(survey):
    engine, models, _ = await survey([], {"coder": "far/c"})
    assert [name for name, facts in models.items() if facts.loaded and facts.remote] == ["far/c", "coder"]
    assert not asked(engine, "/props")


@pytest.mark.parametrize("target", ["b", "bee"])
async def test_a_pinned_name_has_the_state_and_settings_of_its_target(survey, target):
    _, models, _ = await survey(["b"], {"coder": target, "a": target})
    assert {(each.loaded, each.runner, each.context) for each in (models["coder"], models["a"])} == {(True, "b", 1024)}


@pytest.mark.parametrize(("pins", "status"), [({"a": "b"}, 200), ({"a": ""}, 200), ({}, 500)])
async def test_settings_are_not_asked_under_a_name_that_may_load_another_model(survey, pins, status):
    engine, models, _ = await survey(["a"], pins, status)
    assert not asked(engine, "/props")
    assert (models["a"].loaded, models["a"].context) == (not pins, None)


async def test_a_value_is_put_in_llama_cpps_way_only_for_a_model_that_it_serves(survey):
    *_, swap = await survey(["b"], {"coder": "b"})
    bodies = [{"model": name, "repeat_last_n": -1} for name in ("coder", "far/c")]
    for body in bodies:
        swap.adapt(body, Api.CHAT)
    assert [body["repeat_last_n"] for body in bodies] == [1024, -1]
