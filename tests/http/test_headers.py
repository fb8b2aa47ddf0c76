"""What replies say about a request, which headers pass, and where a floor comes from."""

import asyncio

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.simulator import Fault, Script
from tests.harness import CHAT, chunk, sse, user

FAST = {"speed": {"decode": 1000}}


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_names_its_request_lane_wait_and_speed(engines, front, stream):
    gateway = await front({"url": await engines(), **FAST})
    first, second = [(await gateway.chat("chat", stream=stream)).headers for _ in range(2)]
    assert first["x-request-id"] != second["x-request-id"]
    assert (first["x-pacelane-lane"], int(first["x-pacelane-wait-ms"]) >= 0) == ("a", True)
    assert float(first["x-pacelane-predicted-speed"]) == pytest.approx(1000, rel=0.2)
    assert "x-pacelane-below-floor" not in first


async def test_the_wait_header_is_the_time_in_the_queue(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1, times=1)))
    async with gateway.running("chat"):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_status(lambda now: now["queue"] and now["queue"][0]["waited"] > 0.2)
    assert int((await waiter).headers["x-pacelane-wait-ms"]) >= 200


async def test_headers_pass_by_allow_list_only(engines, front):
    private = {"set-cookie": "lane=1", "access-control-allow-origin": "*", "x-internal": "1"}
    script = Script([sse(chunk(content="Hi"), chunk("stop"), "[DONE]")], headers=private)
    engine = await engines(scripts={CHAT: script})
    gateway = await front(engine)
    sent = {"authorization": "Bearer mine", "x-api-key": "mine", "cookie": "a=b", "x-pacelane-priority": "low"}
    for _ in range(2):
        reply = await gateway.chat("chat", stream=True, headers=sent)
        assert reply.whole
        assert not any(name in reply.headers for name in private)
        assert not sent.keys() & engine.requests[-1].headers.keys()
    assert engine.requests[-1].headers["host"] == f"127.0.0.1:{engine.port}"


async def test_with_no_exporter_the_callers_trace_still_reaches_the_lane(engines, front):
    engine = await engines()
    await (await front(engine)).chat("chat", headers={"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"})
    assert engine.requests[0].headers["traceparent"].startswith(f"00-{'ab' * 16}-")


async def test_the_first_floor_that_is_present_counts(engines, front):
    engine = await engines()
    keys = {"ops": {"key": "ops", "admin": True}, "app": {"key": "app", "floor": 2}}
    gateway = await front({"url": engine, **FAST}, floor=1, keys=keys, aliases=["chat@7"])
    app = {"authorization": "Bearer app"}
    for floor, model, headers, fields in [
        (5, "chat@3", app | {"x-pacelane-floor": "5"}, {"throughput_floor": 4}),
        (0, "chat@3", app | {"x-pacelane-floor": "0"}, {}),
        (4, "chat@3", app, {"throughput_floor": 4}),
        (3.5, "chat@3.5", app, {}),
        (2, "chat", app, {}),
        (1, "chat", {}, {}),
        (1, "chat@7", {}, {}),
        (8, "chat@7@8", {}, {}),
    ]:
        reply = await gateway.chat(model, headers=headers, max_tokens=2, **fields)
        assert (reply.json["model"], (await gateway.record(reply))["floor"] or 0) == (model, floor)
        assert "throughput_floor" not in engine.requests[-1].body


async def test_any_suffix_is_a_floor_or_a_clear_refusal(engines, front):
    gateway = await front({"url": await engines(), **FAST})

    def explain(http, suffix):
        return http.post("/admin/explain", json={"model": f"chat@{suffix}", "messages": [user("Hi")]})

    @given(st.integers(0, 10**6).map(str) | st.decimals(0, 1000, places=2).map(str))
    def numbers(http, suffix):
        verdict = explain(http, suffix).json()
        assert (verdict["route"], verdict["floor"]) == ("chat", float(suffix))

    @given(st.sampled_from(["", "nan", "inf", "-1", "1e999", "9" * 5000]) | st.text("0123456789.-+e_@ ٣²x", max_size=5))
    def anything(http, suffix):
        reply = explain(http, suffix)
        if reply.status_code == 200:
            assert 0 <= reply.json()["floor"] == float(suffix) < float("inf")
        else:
            assert reply.json()["error"]["code"] in ("invalid_request", "model_not_found")

    with httpx.Client(base_url=gateway.url, trust_env=False) as http:
        await asyncio.to_thread(numbers, http)
        await asyncio.to_thread(anything, http)
