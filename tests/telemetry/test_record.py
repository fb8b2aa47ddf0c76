"""One record for each request says which model answered, why it waited and whether its floor was kept."""

import asyncio
import json

import pytest

from gateway.simulator import Curve, Fault
from tests.harness import CHAT, capture, until, user


def logged(gateway, reply):
    lines = (json.loads(line) for line in gateway.log.splitlines() if line.startswith("{") and line.endswith("}"))
    return [line for line in lines if line.get("id") == reply.headers["x-request-id"]]


@pytest.mark.parametrize("stream", [True, False])
async def test_a_record_tells_the_whole_story(engines, front, stream):
    lane = {"url": await engines(model="writer", curve=Curve({1: 100}), tokens_per_event=2), "speed": {"decode": 100}}
    gateway = await front(
        {"url": await engines(fault=Fault("status")), "speed": {"decode": 100}}, fallback=[lane], floor=2
    )
    reply = await gateway.chat("chat", max_tokens=40, stream=stream, stream_options={"include_usage": True})
    record = await gateway.record(reply)
    expected = {"route": "chat", "lane": "b", "model": "writer", "stream": stream, "status": 200, "error": None}
    expected |= {"floor": 2, "floor_kept": True, "completion_tokens": 40, "prompt_tokens": reply.usage["prompt_tokens"]}
    assert {name: record[name] for name in expected} == expected
    assert 0 < record["first_token"] < record["seconds"]
    assert record["speed"] == pytest.approx(100, rel=0.8)
    assert record["predicted_speed"] == pytest.approx(100, rel=0.2)
    assert [(each["lane"], each["outcome"] == "ok") for each in record["attempts"]] == [("a", False), ("b", True)]
    assert await until(lambda: logged(gateway, reply)) == [record] == (await gateway.status())["requests"][:1]


async def test_every_refusal_has_one_record(engines, front):
    gateway = await front(await engines(context=256), keys={"ops": {"key": "k", "admin": True}})
    for reply in (
        await gateway.post(CHAT, b"{"),
        await gateway.chat("absent"),
        await gateway.chat("chat", headers={"authorization": "Bearer no"}),
        await gateway.chat("chat", "word " * 999),
    ):
        (record,) = await until(lambda reply=reply: logged(gateway, reply))
        assert (record["status"], record["error"], record["lane"]) == (reply.status, reply.code, None)
    assert (await gateway.get("/admin/requests/unknown")).status == 404


async def test_a_wait_names_its_rule(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1, times=1)))
    async with gateway.running("chat"):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_status(lambda now: now["queue"] and now["queue"][0]["waited"] > 0.1)
    record = await gateway.record(await waiter)
    assert (record["wait_cause"], record["wait"] >= 0.1) == ("slots", True)


async def test_it_says_why_other_lanes_were_not_used(engines, front):
    gateway = await front(await engines(dialect="ollama", context=256), await engines())
    record = await gateway.record(await gateway.chat("chat", "word " * 999))
    assert ("a", "context") in [(each["lane"], each["code"]) for each in record["reasons"]]


@pytest.mark.parametrize(("tokens", "kept"), [(16, False), (15, None)])
async def test_a_floor_is_judged_from_sixteen_tokens(engines, front, tokens, kept):
    gateway = await front({"url": await engines(curve=Curve({1: 40})), "speed": {"decode": 5000}}, floor=2000)
    assert (await gateway.record(await gateway.chat("chat", max_tokens=tokens)))["floor_kept"] is kept


async def test_a_prompt_that_ollama_cut_is_flagged(engines, front):
    overstated = {"/api/ps": capture("ollama/ps")}  # says 4096
    gateway = await front(await engines(dialect="ollama", model="smol", context=256, scripts=overstated))
    records = [await gateway.record(await gateway.chat("chat", "word " * count)) for count in (100, 1000)]
    assert [bool(record["prompt_cut"]) for record in records] == [False, True]


async def test_explain_gives_each_lanes_verdict_and_sends_nothing(engines, front):
    small, large = await engines(context=256), await engines(slots=1, fault=Fault("hang", after=1))
    gateway = await front(small, large)

    async def explain(tokens):
        verdict = (
            await gateway.post(f"/admin/explain?prompt_tokens={tokens}", {"model": "chat", "messages": [user("Hi")]})
        ).json
        return verdict["outcome"], [lane["code"] for lane in sorted(verdict["lanes"], key=lambda lane: lane["lane"])]

    assert await explain(1000) == ("start", ["context", "chosen"])
    assert await explain(100_000) == ("refuse", ["context", "context"])
    assert small.requests + large.requests == []
    async with gateway.running("chat", "word " * 999):
        assert await explain(1000) == ("wait", ["context", "slots"])
        assert (await gateway.status())["queued"] == 0
