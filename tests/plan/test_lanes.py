"""Which lanes a plan has, what it calls them, and which profile each gets."""

import asyncio

import pytest
from msgspec.structs import replace

from bench import plan as bench
from gateway.config.loading import load as load_config
from gateway.core.fleet.lane import digest
from gateway.plan.errors import CannotPlan
from gateway.plan.history import read_records
from gateway.plan.planner import Change, Planner
from gateway.plan.recorded import from_records
from gateway.plan.traffic import Traffic
from gateway.runtime.profiles import Store
from gateway.simulator import Curve
from tests.harness.speech import TRANSCRIBE, in_json, transcribe
from tests.plan.paper import asks, by_id, config_of, lane, measured
from tests.plan.test_recorded import served


async def upgrade(engine, gateway, **settings):
    await engine.kill()
    await gateway.until_status(lambda now: all(each["state"] == "down" for each in now["lanes"]))
    for name, value in settings.items():
        setattr(engine, name, value)
    await engine.start()
    await gateway.until_status(lambda now: all(each["state"] == "up" for each in now["lanes"]))


async def ask_a_while(gateway, **options):
    for _ in range(3):
        assert (await gateway.chat("chat", max_tokens=60, stream=True, **options)).whole
    await asyncio.sleep(10)  # until profiles and records are saved


@pytest.mark.virtual_clock
@pytest.mark.parametrize("setting", [{}, {"model": "qwen.gguf"}])
@pytest.mark.parametrize("new_name", ["qwen.gguf", "/models/qwen.gguf"])
async def test_after_an_upgrade_the_profile_is_that_of_the_new_engine(engines, configure, setting, new_name):
    engine = await engines(model="qwen.gguf", version="old", curve=Curve({1: 10}))
    gateway = await configure({"lanes": {"a": {"url": engine.url} | setting}, "routes": {"chat": {"lanes": ["a"]}}})
    await ask_a_while(gateway)
    await upgrade(engine, gateway, model=new_name, version="new", curve=Curve({1: 50}))
    await ask_a_while(gateway)

    assert bench.predict(gateway, Change(floor=30)).changed.good == 1


@pytest.mark.virtual_clock
async def test_a_model_that_its_server_no_longer_lists_is_no_lane(engines, configure):
    engine = await engines(dialect="ollama", models=["old", "other"], curve=Curve({1: 10}))
    gateway = await configure({"lanes": {"a": {"url": engine.url}}, "routes": {"chat": {"lanes": ["a"]}}})
    await ask_a_while(gateway)
    await upgrade(engine, gateway, models=["new", "newer"], curve=Curve({1: 50}))
    await ask_a_while(gateway)

    assert "a/old:latest" not in bench.predict(gateway, Change()).today.lanes


def on_one_server(config, *profiles):
    return {digest(config.lanes["a"].url, each.about.model): each for each in profiles}


@pytest.mark.parametrize("name", ["a/big:latest", "a/big"])
def test_one_model_of_a_server_is_added_or_removed_by_the_name_that_status_prints(name):
    config = config_of({"a": lane(0)}, {"chat": {"lanes": ["a"]}})
    profiles = [measured(f"a/{model}", {1: 50}, model=model) for model in ("big:latest", "small")]
    planner = Planner(config, on_one_server(config, *profiles), Traffic([asks(0)], "a test"))

    assert set(planner.compare(Change(add_lanes=[name])).changed.lanes) == {"a/big:latest", "a/small", "a+1"}
    assert planner.compare(Change(remove_lanes=[name])).changed.lanes == ["a"]
    with pytest.raises(CannotPlan, match="did you mean `a/small`"):
        planner.compare(Change(add_lanes=["a/smal"]))


def test_pods_are_added_or_removed_by_the_names_that_status_prints():
    config = config_of({"a": {"url": "http://pods.test:8080", "discover": "dns"}})
    planner = Planner(config, by_id(config, measured("a", {1: 50}, pods=3)), Traffic([asks(0)], "a test"))

    assert len(planner.compare(Change(add_lanes=["a@10.0.0.7"])).changed.lanes) == 4
    assert len(planner.compare(Change(remove_lanes=["a@10.0.0.7", "a@10.0.0.8"])).changed.lanes) == 1


def on(lane, route, at):
    record = served(at, route=route)
    record.attempts = [replace(record.attempts[0], lane=lane, route=route)]
    return record


ROUTES = {"chat": {"lanes": ["a"]}, "other": {"lanes": ["b", "spare"]}, "rare": {"lanes": ["c"]}}
WITH_A_SPARE = config_of({name: lane(number) for number, name in enumerate(("a", "b", "c", "spare"))}, ROUTES)


def plan_with_a_spare(records, change):
    profiles = by_id(WITH_A_SPARE, measured("a", {1: 50}), measured("b", {1: 50}))
    return Planner(WITH_A_SPARE, profiles, from_records(records, WITH_A_SPARE)).compare(change)


def test_a_lane_that_was_never_used_needs_no_speed_unless_the_change_is_about_it():
    records = [on("a", "chat", 1), on("b", "other", 2)]
    plan = plan_with_a_spare(records, Change(add_lanes=["a"]))

    assert (plan.changed.requests, plan.changed.good) == (2, 1)
    assert any("`spare` served nothing" in note for note in plan.notes)
    with pytest.raises(CannotPlan, match="no saved profile"):
        plan_with_a_spare(records, Change(add_lanes=["spare"]))


def test_a_route_with_no_known_speed_is_left_out_only_if_it_is_seldom_used():
    plan = plan_with_a_spare([*(on("a", "chat", 5 * at) for at in range(30)), on("c", "rare", 7)], Change())

    assert plan.today.requests == 30 and any("`rare`" in note for note in plan.notes)
    with pytest.raises(CannotPlan, match="`c` has no saved profile"):
        plan_with_a_spare([on("a", "chat", 1), on("c", "rare", 2)], Change())


@pytest.mark.virtual_clock
async def test_a_history_with_speech_infill_users_and_tags_is_planned(engines, configure):
    writer, ears = await engines(curve=Curve({1: 50})), await engines(dialect="openai")
    infilled = {"content": "x", "stop": True, "timings": {"prompt_n": 9, "cache_n": 0, "predicted_n": 1}}
    writer.scripts["/infill"], ears.scripts[TRANSCRIBE] = in_json(infilled), in_json({"text": "a letter"}, after=0.5)
    routes = {"chat": {"lanes": ["a"], "floor": 20}, "dictation": {"lanes": ["ears"]}}
    gateway = await configure({"lanes": {"a": writer, "ears": {"url": ears, "speech_only": True}}, "routes": routes})
    assert (await transcribe(gateway, model="dictation")).status == 200
    assert (await gateway.post("/infill", {"model": "chat", "input_prefix": "a", "input_suffix": "b"})).status == 200
    await ask_a_while(gateway, headers={"x-pacelane-user": "ann", "x-pacelane-tag": "smith-v-jones"})

    config = load_config(gateway.config_path)
    traffic = from_records(read_records(gateway.state_dir), config)
    plan = Planner(config, Store(gateway.state_dir).by_lane_id(), traffic).search(Change(), "floor", 0.95)
    assert plan.today.requests == 4 and 40 < plan.search.best <= 50
    assert any("speech" in note and note.endswith(": 1.") for note in plan.notes)
