"""Every error has its status, its code, the request's id and its cause."""

import asyncio
import json

import pytest

from gateway.simulator import Curve, Fault
from tests.harness import CHAT, DIALECTS, IMAGE, user

GOOD = {"model": "chat", "messages": [user("Hi")]}


def assert_error(reply, status, code, *phrases):
    assert (reply.status, reply.code, reply.streamed) == (status, code, False), reply
    assert {"message", "type", "code", "param"} <= reply.error.keys()
    for phrase in (reply.headers["x-request-id"], *phrases):
        assert phrase in reply.error["message"]


BAD_BODIES = [
    b"",
    b"{",
    b"[]",
    b"null",
    b'{"model": "chat", "messages": [{"role": "user", "content": "Hi"}]} more',
    b'{"model": "chat", "messages": [{"role": "user", "content": "\xff"}]}',
    b'{"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "other": "\xff"}',
    b'{"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "throughput_floor": NaN}',
    b'{"model": "chat", "messages": [{"role": "user", "content": "Hi"}], "throughput_floor": 1e999}',
    {"messages": GOOD["messages"]},
    {"model": "chat"},
]
BAD_FIELDS = {
    "model": [7, None, ["chat"]],
    "messages": ["Hi", [], ["Hi"], [None], {"role": "user"}, [user(7)]],
    "stream": ["yes", 1],
    "stream_options": ["usage", []],
    "max_tokens": ["9", 1.5, True],
    "max_completion_tokens": [[]],
    "n": [0, -1, "2"],
    "tools": ["weather"],
    "throughput_floor": [-1, "fast", True, [], 10**400],
}
BAD_HEADERS = {"x-pacelane-floor": ["fast", "-1", "nan", "inf", "1e999"], "x-pacelane-priority": ["urgent"]}


async def test_a_bad_request_never_reaches_a_lane(engines, front):
    engine = await engines()
    gateway = await front(engine)
    cases = [(body, None, "") for body in BAD_BODIES]
    cases += [(GOOD | {name: value}, None, name) for name, values in BAD_FIELDS.items() for value in values]
    cases += [(GOOD, {name: value}, name) for name, values in BAD_HEADERS.items() for value in values]
    let_through = []
    for body, headers, culprit in cases:
        reply = await gateway.post(CHAT, body, headers)
        if (reply.status, reply.code) != (400, "invalid_request") or culprit not in str(reply.error):
            let_through.append((body, headers, reply.status, reply.error))
    assert let_through == []
    assert engine.requests == []


async def test_odd_but_valid_json_is_never_the_gateways_own_failure(engines, front):
    gateway = await front(await engines())
    parts = [[None], [7], [{}], [{"type": "text"}], [{"type": "text", "text": 7}], [{"type": []}], {}, "\ud83d"]
    bodies = [GOOD | {"messages": [user(content)]} for content in parts]
    bodies += [GOOD | {"max_tokens": limit} for limit in (0, -1, 10**30)]
    bodies += [GOOD | {"n": 10**30}, GOOD | {"model": "\ud83d"}, GOOD | {"model": "x" * 100_000}]
    for body in bodies:
        reply = await gateway.post(CHAT, body)
        assert reply.status in (200, 400, 404), (body, reply)
        assert len(reply.body) < 100_000 or reply.status == 200


@pytest.mark.parametrize("value", ["1e999", '"\\ud83d"'], ids=["huge number", "half a character"])
async def test_nor_is_a_value_that_python_cannot_hold_in_a_field_that_is_looked_at(engines, front, value):
    gateway = await front(await engines(dialect="ollama"))
    for fields in (
        {"logprobs": "VALUE"},
        {"stream": True, "stream_options": {"other": "VALUE"}},
        {"messages": [{"role": "developer", "content": "Hi", "other": "VALUE"}]},
    ):
        reply = await gateway.post(CHAT, json.dumps(GOOD | fields).replace('"VALUE"', value).encode())
        assert reply.status in (200, 400), (fields, reply)


async def test_an_unknown_model_is_told_the_nearest(engines, front):
    assert_error(await (await front(await engines())).chat("chta"), 404, "model_not_found", "chat")


async def test_unknown_paths_and_methods_have_the_same_shape(engines, front):
    gateway = await front(await engines())
    for reply, status in [(await gateway.post("/v1/images/generations", GOOD), 404), (await gateway.get(CHAT), 405)]:
        assert (reply.status, bool(reply.error["message"])) == (status, True)


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_prompt_that_fits_no_lane(engines, front, dialect):
    engine = await engines(dialect=dialect, context=512)
    gateway = await front(engine)
    for prompt in ("stone river " * 300, "7" * 600, "龙" * 600):
        reply = await gateway.chat("chat", prompt, stream=True)
        assert_error(reply, 400, "context_length_exceeded", "maximum context length", "512")
    assert not any(request.token_times for request in engine.requests)
    assert (await gateway.chat("chat", "stone river " * 100)).whole


@pytest.mark.parametrize("dialect", ["llama.cpp", "vllm"])
async def test_near_the_limit_the_engines_own_count_decides(engines, front, dialect):
    gateway = await front(await engines(dialect=dialect, context=512))
    assert (await gateway.chat("chat", " elephant" * 495, max_tokens=2)).whole
    assert (await gateway.chat("chat", " a" * 510, max_tokens=2)).code == "context_length_exceeded"


async def test_an_image_is_not_counted_by_its_base64(engines, front):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A1b2" * 250_000}}
    assert (await (await front(await engines(dialect="ollama", context=8192))).chat("chat", [image])).whole


@pytest.mark.parametrize("dialect", ["llama.cpp", "ollama"])
async def test_an_image_that_no_lane_can_see_is_refused(engines, front, dialect):
    engine = await engines(dialect=dialect, abilities=frozenset())
    reply = await (await front(engine)).chat("chat", [IMAGE])
    assert (reply.status, "image" in reply.error["message"], engine.requests) == (400, True, [])


@pytest.mark.parametrize(("model", "below_floor", "status"), [("chat@50", "serve", 400), ("chat", "refuse", 503)])
async def test_a_floor_that_no_lane_can_reach(engines, front, model, below_floor, status):
    lane = {"url": await engines(curve=Curve({1: 20})), "speed": {"decode": 20}}
    reply = await (await front(lane, floor=50, below_floor=below_floor)).chat(model)
    assert_error(reply, status, "floor_unreachable", "20", "50")
    assert reply.headers["x-should-retry"] == "false"


async def test_a_routes_floor_gives_way_on_the_fastest_lane(engines, front):
    lanes = [{"url": await engines(curve=Curve({1: speed})), "speed": {"decode": speed}} for speed in (10, 20)]
    reply = await (await front(*lanes, floor=50)).chat("chat", max_tokens=2)
    assert (reply.whole, reply.lane, reply.headers["x-pacelane-below-floor"]) == (True, "b", "true")


async def test_waiting_too_long(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1)), max_wait=0.2)
    async with gateway.running("chat"):
        reply = await gateway.chat("chat", stream=True)
    assert_error(reply, 429, "queue_timeout", "slot")
    assert 1 <= int(reply.headers["retry-after"]) <= 60


async def test_a_full_queue_refuses_the_newcomer_and_serves_the_rest(engines, front):
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1, times=1)), limits={"max_queue": 2})
    async with gateway.running("chat"):
        waiters = asyncio.gather(gateway.chat("chat"), gateway.chat("chat"))
        await gateway.until_queued(2)
        reply = await gateway.chat("chat")
    assert_error(reply, 429, "queue_full")
    assert 1 <= int(reply.headers["retry-after"]) <= 60
    assert all(each.whole for each in await waiters)


async def test_every_lane_failing_gives_each_ones_reason(engines, front):
    a, b = [await engines(fault=Fault("status", status=status)) for status in (500, 503)]
    assert_error(await (await front(a, b)).chat("chat", stream=True), 502, "lane_failed", "a: ", "500", "b: ", "503")
    assert (len(a.requests), len(b.requests)) == (1, 1)


@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"logprobs": True}], ids=["streamed", "assembled", "whole"])
async def test_a_lane_that_never_answers(engines, front, fields):
    gateway = await front({"url": await engines(fault=Fault("hang")), "timeouts": {"first_token": 0.2, "idle": 0.2}})
    assert_error(await gateway.chat("chat", max_tokens=1, **fields), 504, "lane_timeout")


async def test_no_lane_up_is_refused_while_the_gateway_stays_ready(engines, front):
    engine = await engines()
    gateway = await front(engine)
    await engine.kill()
    assert (await gateway.chat("chat")).code in ("lane_failed", "no_lane_available")
    assert_error(await gateway.chat("chat"), 503, "no_lane_available", "a: ")
    assert [(await gateway.get(path)).status for path in ("/healthz", "/readyz")] == [200, 200]


@pytest.mark.parametrize("version", ["old", "current"])
async def test_a_lanes_own_refusal_is_relayed_and_not_retried(engines, front, version):
    a, b = [
        await engines(dialect="vllm", version=version, fault=Fault("status", status=400, message="Bad seed"))
        for _ in "ab"
    ]
    reply = await (await front(a, b)).chat("chat", stream=True)
    assert (reply.status, "Bad seed" in reply.error["message"]) == (400, True)
    assert len(a.requests + b.requests) == 1
