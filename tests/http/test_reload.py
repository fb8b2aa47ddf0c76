"""routes.yaml can change under running requests, and a bad file changes nothing."""

import asyncio

import pytest

from gateway.simulator import Curve, Fault, words
from tests.harness import chat_config, until


def text(engine, route):
    return f"lanes: {{a: {{url: '{engine.url}'}}}}\nroutes: {{{route}: {{lanes: [a]}}}}\n"


def offers(route):
    return lambda now: [each["name"] for each in now["routes"]] == [route]


async def test_an_edit_a_rename_and_a_symlink_swap_are_each_noticed(engines, front, tmp_path):
    engine = await engines()
    gateway = await front(engine)
    gateway.config_path.write_text(text(engine, "edited"))
    await gateway.until_status(offers("edited"))
    # As Kubernetes does it: the file is a link through a folder that is itself a link, and that one is swapped.
    for name in ("renamed", "swapped"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "routes.yaml").write_text(text(engine, name))
    (tmp_path / "data").symlink_to("renamed")
    (tmp_path / "link").symlink_to(tmp_path / "data" / "routes.yaml")
    (tmp_path / "link").replace(gateway.config_path)
    await gateway.until_status(offers("renamed"))
    (tmp_path / "next").symlink_to("swapped")
    (tmp_path / "next").replace(tmp_path / "data")
    await gateway.until_status(offers("swapped"))
    assert [(await gateway.chat(name)).status for name in ("swapped", "renamed")] == [200, 404]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("lanes: {a: {url: 'http://127", "YAML"),
        ("lanes: {a: {ur: x}}", "`url`"),
        (None, "cannot be read"),
    ],
    ids=["empty", "half written", "misspelt", "deleted"],
)
async def test_a_bad_file_leaves_the_last_good_config_and_shows_why(engines, front, content, cause):
    engine = await engines()
    gateway = await front(engine)
    gateway.config_path.unlink() if content is None else gateway.write_config(content)
    await gateway.until_status(lambda now: cause in (now["config"]["error"] or ""))
    assert (await gateway.chat("chat")).whole
    assert await gateway.metric("pacelane_config_valid") == 0
    await gateway.reload(chat_config(engine))
    assert (await gateway.status())["config"]["error"] is None


@pytest.mark.parametrize(
    ("name", "change"),
    [("a", {}), ("renamed", {}), ("a", {"timeouts": {"connect": 9}}), ("a", {"api_key": "new"}), ("a", {"model": "m"})],
    ids=["same", "renamed", "new timeout", "new key", "model spelt out"],
)
async def test_a_running_stream_keeps_its_slot(engines, front, name, change):
    engine = await engines(slots=1, fault=Fault("pause", after=1))
    gateway = await front(engine)
    async with gateway.running("chat") as reply:
        await gateway.reload({"lanes": {name: {"url": engine, **change}}, "routes": {"chat": {"lanes": [name]}}})
        await gateway.until_state(name, "up")
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_status(lambda now: now["queue"] or engine.peak > 1)
        engine.fault.release()
        assert (await reply.read()).whole
    assert ((await waiter).lane, engine.peak) == (name, 1)


async def test_a_removed_lane_finishes_its_streams_while_waiters_move_on(engines, front):
    old, new = await engines(slots=1, fault=Fault("pause", after=1)), await engines()
    gateway = await front(old)
    async with gateway.running("chat") as reply:
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        await gateway.reload({"lanes": {"new": new}, "routes": {"chat": {"lanes": ["new"]}}})
        assert (await waiter).lane == "new"
        old.fault.release()
        assert ((await reply.read()).whole, reply.text) == (True, words(16))
    await until(lambda: old.connections == 0)


async def test_a_lane_that_is_removed_and_put_back_still_counts_its_stream(engines, front):
    engine = await engines(slots=1, fault=Fault("hang", after=1, times=1))
    gateway = await front(engine)
    async with gateway.running("chat"):
        await gateway.reload(chat_config(await engines()))
        await gateway.reload(chat_config(engine))
        await gateway.until_state("a", "up")
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_status(lambda now: now["queue"] or waiter.done())
        assert len(engine.requests) == 1
    assert (await waiter).whole


async def test_a_waiter_starts_when_slots_are_added_and_is_refused_when_its_route_goes(engines, front):
    engine = await engines(fault=Fault("hang", after=1, marker="Stay"))
    gateway = await front({"url": engine, "slots": 1})
    async with gateway.running("chat", "Stay"), asyncio.timeout(30):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        await gateway.reload(chat_config({"url": engine, "slots": 2}))
        assert (await waiter).whole
        waiter = asyncio.create_task(gateway.chat("chat", n=2))
        await gateway.until_queued(1)
        await gateway.reload(text(engine, "other").replace("}}\nroutes", ", slots: 2}}\nroutes"))
        assert (await waiter).code in ("model_not_found", "no_lane_available")


async def test_what_was_measured_and_what_was_drained_carry_over(engines, front):
    engine = await engines(curve=Curve({1: 200}))
    gateway = await front(engine)
    await gateway.chat("chat", max_tokens=60, stream=True)
    await gateway.until_status(lambda now: now["lanes"][0]["speed"]["source"] == "measured")
    await gateway.post("/admin/lanes/a/drain")
    await gateway.reload(chat_config(engine, max_wait=9))
    lane = (await gateway.lanes())["a"]
    assert (lane["state"], lane["speed"]["source"]) == ("drained", "measured")
