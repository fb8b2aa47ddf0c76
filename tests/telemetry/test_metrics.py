"""/metrics counts what happened, under labels that a client cannot invent."""

import asyncio

from gateway.simulator import Curve, Fault
from tests.harness import chat_config


async def test_each_event_is_counted_once(engines, serve):
    a, b = [await engines(slots=1, curve=Curve({1: 200}), experts=(8, 2)) for _ in range(2)]
    lanes = [
        {"url": a, "speed": {"decode": 200}, "experts": {"total": 8, "active": 2}},
        {"url": b, "speed": {"decode": 20}},
    ]
    gateway = await serve(chat_config(*lanes, floor=1))
    replies = [await gateway.chat("chat", max_tokens=20)]
    for fault in (Fault("status", times=1), Fault("cut", after=5, times=1)):
        a.fault = b.fault = fault  # strikes whichever lane is tried first
        replies.append(await gateway.chat("chat", max_tokens=20, stream=True))
    assert all(reply.whole for reply in replies)
    served = [(await gateway.record(reply))["lane"] for reply in replies]
    await gateway.record(await gateway.chat("chat", "word " * 50_000))
    for name, labels, value in [
        ("pacelane_requests_total", {"lane": "a", "code": "ok"}, served.count("a")),
        ("pacelane_requests_total", {"lane": "b", "code": "ok"}, served.count("b")),
        ("pacelane_requests_total", {"code": "context_length_exceeded"}, 1),
        ("pacelane_refusals_total", {"code": "context_length_exceeded", "reason": "context"}, 1),
        ("pacelane_failovers_total", {}, 1),
        ("pacelane_continuations_total", {}, 1),
        ("pacelane_tokens_total", {"kind": "completion"}, 60),
        ("pacelane_floors_total", {"outcome": "kept"}, 3),
        ("gen_ai_server_request_duration_seconds_count", {"gen_ai_operation_name": "chat"}, 4),
        ("gen_ai_server_time_to_first_token_seconds_count", {}, 3),
        ("gen_ai_server_time_per_output_token_seconds_count", {}, 3),
    ]:
        assert await gateway.metric(name, route="chat", **labels) == value, (name, labels)
    assert await gateway.metric("pacelane_prediction_error_count", lane="a") >= 1

    await gateway.post("/admin/lanes/b/drain")
    a.fault = Fault("hang", after=1, times=1)
    async with gateway.running("chat"):
        waiter = asyncio.create_task(gateway.chat("chat"))
        await gateway.until_queued(1)
        for name, labels, value in [
            ("pacelane_queue_depth", {"route": "chat"}, 1),
            ("pacelane_streams", {"lane": "a"}, 1),
            ("pacelane_experts_touched", {"lane": "a"}, 0.25),
            ("pacelane_lane_state", {"lane": "b", "state": "drained"}, 1),
            ("pacelane_lane_state", {"lane": "b"}, 1),
            ("pacelane_config_valid", {}, 1),
        ]:
            assert await gateway.metric(name, **labels) == value, (name, labels)
    await gateway.record(await waiter)
    assert await gateway.metric("pacelane_queue_wait_seconds_count", route="chat") >= 1
    assert await gateway.metric("pacelane_streams") + await gateway.metric("pacelane_queue_depth") == 0


async def test_buckets_reach_long_requests_and_resolve_ordinary_speeds(engines, front):
    gateway = await front(await engines())
    await gateway.record(await gateway.chat("chat"))
    lines = (await gateway.get("/metrics")).body.decode().splitlines()

    def bounds(name):
        return {float(line.split('le="')[1].split('"')[0]) for line in lines if line.startswith(f"{name}_bucket")}

    assert any(600 <= bound < float("inf") for bound in bounds("gen_ai_server_request_duration_seconds"))
    assert sum(1 / 200 <= bound <= 1 / 10 for bound in bounds("gen_ai_server_time_per_output_token_seconds")) >= 6


async def test_a_client_cannot_make_label_values(engines, front):
    error = Fault("status", status=400, message="invented", marker="fail")
    gateway = await front(await engines(fault=error))
    for model, prompt in [("invented", "Hi"), ("chat@0.31337", "Hi"), ("chat", "fail")]:
        await gateway.record(await gateway.chat(model, prompt, user="invented"))
    await gateway.get("/invented")
    page = (await gateway.get("/metrics")).body
    assert b"invented" not in page and b"chat@" not in page


async def test_a_removed_lanes_gauges_go_with_it(engines, front):
    engine = await engines()
    gateway = await front(engine, await engines())
    assert await gateway.metric("pacelane_lane_state", lane="b", state="up") == 1
    reloads = await gateway.metric("pacelane_config_reloads_total")
    await gateway.reload(chat_config(engine))
    await gateway.until_status(lambda now: len(now["lanes"]) == 1)
    assert await gateway.metric("pacelane_lane_state", lane="b") == 0
    assert await gateway.metric("pacelane_config_reloads_total") == reloads + 1


async def test_a_steps_floor_and_a_refusal_after_a_step_are_counted(engines, configure):
    lanes = {"early": await engines(curve=Curve({1: 200}), length=20), "late": await engines(context=256)}
    steps = [{"route": "early"}, {"route": "late"}]
    routes = {"early": {"lanes": ["early"], "floor": 1}, "late": {"lanes": ["late"]}, "in-turn": {"steps": steps}}
    gateway = await configure({"lanes": lanes, "routes": routes})
    record = await gateway.record(await gateway.chat("in-turn", "word " * 2000))
    assert [attempt["lane"] for attempt in record["attempts"]] == ["early"]
    assert await gateway.metric("pacelane_floors_total", route="early", lane="early", outcome="kept") == 1
    assert await gateway.metric("pacelane_refusals_total", route="in-turn", code="context_length_exceeded") == 1


async def test_disabling_the_sdk_does_not_empty_the_page(engines, serve):
    gateway = await serve(chat_config(await engines()), env={"OTEL_SDK_DISABLED": "true"})
    await gateway.record(await gateway.chat("chat"))
    for name in ("pacelane_requests_total", "pacelane_lane_state", "gen_ai_server_request_duration_seconds_count"):
        assert await gateway.metric(name, lane="a") == 1, name
