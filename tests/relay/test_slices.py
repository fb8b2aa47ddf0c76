"""Long prompts on llama.cpp: read in slices where that works, and never sent again in a way that could abort it."""

import asyncio
from itertools import pairwise

import pytest

from gateway.simulator import Script, words
from tests.harness import user
from tests.relay.pausing import LONG, LOW, PREFILL, WORK, attempts, interrupt, lane_of, one_slot, paused_work

pytestmark = pytest.mark.virtual_clock


def slices(engine):
    prompts = (each.body["prompt"] for each in engine.probes if each.path == "/completion")
    return [prompt for prompt in prompts if isinstance(prompt, list)]


async def ask_long(gateway, topic="", **fields):
    reply = await gateway.chat("chat", f"{topic}{WORK} [[tokens=3]]{LONG}", headers=LOW, **fields)
    assert (reply.whole, reply.text) == (True, words(3)), reply
    return reply


@pytest.mark.parametrize("version", ["current", "new"])
@pytest.mark.parametrize("fields", [{}, {"stream": True, "stream_options": {"include_usage": True}}], ids=str)
async def test_slices_are_growing_prefixes_and_do_not_show_in_the_usage(engines, front, fields, version):
    engine = await one_slot(engines, version=version)
    usage = (await ask_long(await front(lane_of(engine)), **fields)).usage
    *shorter, longest = slices(engine)
    assert all(each == longest[: len(each)] for each in shorter)
    sizes = [0, *map(len, slices(engine)), usage["prompt_tokens"]]
    assert all(0 < after - before < 1.5 * PREFILL for before, after in pairwise(sizes))
    assert 4000 < usage["prompt_tokens"] < 4030
    assert (usage["completion_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (3, 0)


async def test_a_person_waits_for_one_slice_and_nothing_is_read_twice(engines, front):
    engine = await one_slot(engines, slots=2, prefill_chunk=2048, version="new")
    gateway = await front(lane_of(engine, slots=1))
    async with asyncio.timeout(4000 / PREFILL + 2):
        work = asyncio.create_task(ask_long(gateway))
        await asyncio.sleep(4.2)
        await asyncio.wait_for(interrupt(gateway), 1.5)
        await work


@pytest.mark.parametrize("version", ["current", "new"])
@pytest.mark.parametrize("path", ["/completion", "/tokenize", "/apply-template"])
@pytest.mark.parametrize("status", [200, 403, 404])
async def test_a_lane_that_hides_a_path_gets_plain_requests_from_then_on(engines, front, path, status, version):
    page = Script([b"<html>"], status=status, content_type="text/html")
    engine = await one_slot(engines, scripts={path: page}, version=version)
    gateway = await front(lane_of(engine))
    await ask_long(gateway, "One")
    await ask_long(gateway, "Two")
    assert sum(each.path == path for each in engine.probes) == 1


@pytest.mark.parametrize("version", ["current", "new"])
async def test_a_lane_with_no_prompt_cache_stops_being_sliced(engines, front, version):
    engine = await one_slot(engines, prompt_cache=False, version=version)
    gateway = await front(lane_of(engine))
    for topic in ("One", "Two", "Three", "Four"):
        await ask_long(gateway, topic)
    assert len(slices(engine)) == (4 if version == "new" else 0)


async def test_a_request_that_turns_the_cache_off_is_not_sliced(engines, front):
    engine = await one_slot(engines)
    await ask_long(await front(lane_of(engine)), cache_prompt=False)
    assert not slices(engine)


@pytest.mark.parametrize(
    ("hybrid", "version", "may_abort"), [(True, "current", True), (True, "new", False), (False, "current", False)]
)
async def test_only_a_model_that_may_abort_goes_without_its_cache(engines, front, hybrid, version, may_abort):
    engine = await one_slot(engines, hybrid=hybrid, version=version)
    gateway = await front(lane_of(engine))
    async with paused_work(gateway, engine) as work:
        pass
    assert (await work).text == words(40)
    assert [each.body.get("cache_prompt", True) for each in attempts(engine)] == [True, not may_abort]
    await ask_long(gateway)
    assert bool(slices(engine)) is not may_abort


async def test_there_a_message_is_not_paused_before_its_answer_as_it_cannot_turn_the_cache_off(engines, front):
    engine = await one_slot(engines, hybrid=True)
    gateway = await front(lane_of(engine))
    body = {"model": "chat", "messages": [user(WORK + LONG)], "max_tokens": 1, "stream": True}
    work = asyncio.create_task(gateway.post("/v1/messages", body, LOW))
    await asyncio.sleep(2)
    await interrupt(gateway)
    assert (await work).events[-1]["type"] == "message_stop"
    assert attempts(engine)[0].token_times
