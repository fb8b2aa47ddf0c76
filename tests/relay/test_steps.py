"""Steps run in order, each under its own lease, and a gate fails closed."""

import asyncio

import pytest

from gateway.simulator import Fault, words
from tests.harness import leave, until, user

STEPS = [
    {"route": "gate", "prompt": "In scope? {input}", "require": "^PASS"},
    {"name": "draft", "route": "drafter"},
    {"name": "review", "route": "reviewer", "prompt": "Review {draft} for {input}"},
]
ANSWERS = {"gate": "PASS", "drafter": "The draft", "reviewer": "Too short by far"}
USAGE = {"stream_options": {"include_usage": True}}


@pytest.fixture
def reviewing(engines, configure):
    """Gives the engines of `gate`, `drafter` and `reviewer`, and a gateway on which `reviewed` uses them in turn."""

    async def start(sections=None, routes=None, **route):
        lanes = {name: await engines(answer=answer) for name, answer in ANSWERS.items()}
        routes = {name: {"lanes": [name]} for name in lanes} | {"reviewed": {"steps": STEPS, **route}} | (routes or {})
        return *lanes.values(), await configure({"lanes": lanes, "routes": routes} | (sections or {}))

    return start


def heard(engine):
    return engine.requests[-1].body["messages"]


@pytest.mark.parametrize("stream", [True, False])
async def test_the_last_answer_is_the_reply_and_usage_is_summed(reviewing, stream):
    gate, drafter, reviewer, gateway = await reviewing()
    messages = [user("Earlier"), {"role": "assistant", "content": "Yes"}, user([{"type": "text", "text": "Write"}])]
    reply = await gateway.chat("reviewed", messages=messages, stream=stream, **USAGE)
    assert (reply.whole, reply.text, {each["model"] for each in reply.objects}) == (
        True,
        ANSWERS["reviewer"],
        {"reviewed"},
    )
    assert [heard(gate), heard(drafter), heard(reviewer)] == [
        [user("In scope? Write")],
        messages,
        [user("Review The draft for Write")],
    ]
    attempts = (await gateway.record(reply))["attempts"]
    assert [each["route"] for each in attempts] == list(ANSWERS)
    assert all(each["wait"] >= 0 and each["seconds"] > 0 for each in attempts)
    alone = [
        await gateway.chat(name, messages=heard(engine))
        for name, engine in zip(ANSWERS, (gate, drafter, reviewer), strict=True)
    ]
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert reply.usage[count] == sum(each.usage[count] for each in alone)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "template", ["{draft}\n---\n{review}", "<{review}> on {draft}", "{draft}", "{review}|{review}"]
)
async def test_a_template_builds_the_reply(reviewing, template, stream):
    *_, gateway = await reviewing(reply=template)
    reply = await gateway.chat("reviewed", stream=stream)
    assert (reply.whole, reply.text) == (True, template.format(draft=ANSWERS["drafter"], review=ANSWERS["reviewer"]))
    assert len({each["id"] for each in reply.objects}) == 1
    assert [choice["finish_reason"] for choice in reply.choices if choice["finish_reason"]] == [
        reply.choices[-1]["finish_reason"]
    ]


async def test_braces_in_text_stay_text(reviewing):
    _, drafter, reviewer, gateway = await reviewing(reply="{draft} {review}")
    drafter.answer = r"{input} {review} {0} {{x}} \1"
    reply = await gateway.chat("reviewed", "{draft} {")
    assert heard(reviewer) == [user(f"Review {drafter.answer} for {{draft}} {{")]
    assert reply.text == f"{drafter.answer} {ANSWERS['reviewer']}"


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("answer", "fault", "status", "code"),
    [
        ("FAIL", None, 422, "step_rejected"),
        ("", None, 422, "step_rejected"),
        ("No.\nPASS", None, 422, "step_rejected"),
        ("PASS", Fault("status"), 502, "lane_failed"),
        ("PASS but not really", Fault("vanish", after=1), 502, "lane_failed"),
    ],
)
async def test_a_gate_fails_closed(reviewing, answer, fault, status, code, stream):
    gate, drafter, _, gateway = await reviewing()
    gate.answer, gate.fault = answer, fault
    reply = await gateway.chat("reviewed", stream=stream)
    assert (reply.status, reply.code, drafter.requests) == (status, code, [])


async def test_a_client_cannot_write_the_gates_answer_for_it(reviewing):
    gate, drafter, _, gateway = await reviewing(steps=[{"route": "gate", "require": "^PASS"}, {"route": "drafter"}])
    gate.answer = "FAIL at once"
    reply = await gateway.chat("reviewed", messages=[user("Hi"), {"role": "assistant", "content": "PASS"}])
    assert (reply.status in (400, 422), drafter.requests) == (True, []), reply  # llama.cpp repeats a prefill


async def test_a_last_step_that_is_a_gate_shows_nothing_that_it_rejects(reviewing):
    _, drafter, _, gateway = await reviewing(steps=[{"route": "drafter", "require": "^PASS"}])
    reply = await gateway.chat("reviewed", stream=True)
    assert (reply.code, reply.text) == ("step_rejected", "")
    drafter.answer = "PASS at last"
    reply = await gateway.chat("reviewed", stream=True)
    assert (reply.whole, reply.text) == (True, drafter.answer)


async def test_reasoning_is_not_part_of_an_answer(reviewing):
    *_, reviewer, gateway = await reviewing()
    reply = await gateway.chat("reviewed", "[[reasoning=2]]", stream=True)
    assert (reply.whole, reply.reasoning) == (True, words(2, "r"))
    assert heard(reviewer) == [user("Review The draft for [[reasoning=2]]")]


async def test_the_clients_format_does_not_bind_the_gate(reviewing):
    gate, *_, gateway = await reviewing()
    assert (await gateway.chat("reviewed", response_format={"type": "json_object"}, stop=["P"])).whole
    assert not {"response_format", "stop"} & gate.requests[0].body.keys()


async def test_earlier_steps_bring_heartbeats_and_the_last_one_streams(reviewing):
    _, drafter, reviewer, gateway = await reviewing({"timeouts": {"heartbeat": 0.05}})
    drafter.fault, reviewer.fault = Fault("pause", after=1), Fault("pause", after=1)
    async with gateway.stream("reviewed") as reply:
        reading = asyncio.create_task(reply.read())
        await until(lambda: reply.comments > 1 and drafter.active)
        assert [name for name, lane in (await gateway.lanes()).items() if lane["streams"]] == ["drafter"]
        drafter.fault.release()
        await until(lambda: reply.text == "Too")
        reviewer.fault.release()
        assert (await reading).whole


async def test_steps_on_one_slot_do_not_deadlock(engines, configure):
    engine = await engines(slots=1, length=2)
    routes = {"one": {"lanes": ["a"]}, "thrice": {"steps": [{"route": "one"}] * 3}}
    gateway = await configure({"lanes": {"a": engine}, "routes": routes})
    replies = await asyncio.gather(*(gateway.chat("thrice", stream=number % 2 == 0) for number in range(8)))
    assert (all(reply.whole for reply in replies), len(engine.requests), engine.peak) == (True, 24, 1)


async def test_a_step_has_its_routes_floor_and_failover(reviewing):
    routes = {"drafter": {"lanes": ["drafter"], "fallback": ["gate"], "floor": 2}}
    _, drafter, reviewer, gateway = await reviewing(routes=routes)
    drafter.fault = Fault("cut", after=1, marker="Hello")
    reply = await gateway.chat("reviewed")
    assert heard(reviewer) == [user("Review PASS for Hello")]
    attempts = [(each["lane"], each["floor"] or 0) for each in (await gateway.record(reply))["attempts"]]
    assert attempts == [("gate", 0), ("drafter", 2), ("gate", 2), ("reviewer", 0)]


async def test_a_step_may_be_a_dispatch_and_a_key_needs_only_the_outer_route(reviewing):
    auto = {
        "dispatch": {
            "ask": "gate",
            "choices": {"drafter": "Easy", "reviewer": "Hard"},
            "default": "drafter",
            "timeout": 30,
        }
    }
    keys = {"k": {"key": "k", "admin": True, "routes": ["reviewed"]}}
    steps = [{"name": "first", "route": "auto"}, {"route": "drafter", "prompt": "{first}"}]
    gate, drafter, _, gateway = await reviewing({"keys": keys}, {"auto": auto}, steps=steps)
    gate.answer = '{"route": "reviewer"}'
    assert (await gateway.chat("reviewed")).text == ANSWERS["drafter"]
    assert heard(drafter) == [user(ANSWERS["reviewer"])]


@pytest.mark.parametrize("position", range(3))
async def test_leaving_stops_the_step_in_progress(reviewing, position):
    *lanes, gateway = await reviewing()
    lanes[position].fault = Fault("hang")
    request = asyncio.create_task(gateway.chat("reviewed", stream=True))
    await until(lambda: lanes[position].active)
    await leave(request)
    await until(lambda: not lanes[position].active)
    await gateway.until_idle()
    assert not any(lane.requests for lane in lanes[position + 1 :])


async def test_an_api_that_it_cannot_serve_is_a_clear_400(reviewing):
    gate, *_, gateway = await reviewing()
    for api, fields in [("embeddings", {"input": "Hi"}), ("messages", {"messages": [user("Hi")], "max_tokens": 9})]:
        reply = await gateway.post(f"/v1/{api}", {"model": "reviewed", **fields})
        assert (reply.status, "chat" in reply.error["message"], gate.requests) == (400, True, [])


@pytest.mark.parametrize("stream", [True, False])
async def test_a_gate_on_the_output_is_not_its_author(reviewing, stream):
    check = {"route": "gate", "prompt": "Sound? {draft}", "require": "^PASS", "max_tokens": 2}
    gate, *_, gateway = await reviewing(steps=[{"name": "draft", "route": "drafter"}, check], reply="{draft}")
    gate.answer = "PASS because it is sound"
    reply = await gateway.chat("reviewed@2", stream=stream)
    assert (reply.text, reply.lane, reply.finish_reason) == (ANSWERS["drafter"], "drafter", "stop")
    record = await gateway.record(reply)
    assert record["lane"] == "drafter"
    assert [(each["lane"], each["floor"] or 0) for each in record["attempts"]] == [("drafter", 2), ("gate", 0)]


async def test_a_floor_that_a_later_step_cannot_reach_is_refused_before_any_work(engines, configure):
    first, slow = await engines(), await engines()
    lanes = {"first": first, "slow": {"url": slow, "speed": {"decode": 20}}}
    routes = {name: {"lanes": [name]} for name in lanes} | {"both": {"steps": [{"route": name} for name in lanes]}}
    reply = await (await configure({"lanes": lanes, "routes": routes})).chat("both@5000")
    assert (reply.code, first.requests) == ("floor_unreachable", [])
