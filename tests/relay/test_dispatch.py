"""A small model picks the route. Any other answer, or none, means the default."""

import asyncio
import json

import pytest

from gateway.simulator import Fault, words
from tests.harness import IMAGE, TOOLS, leave, until, user

CHOICES = {"drafter": "Drafting and editing", "reasoner": "Analysis in several steps"}
REASONER = '{"route": "reasoner"}'


@pytest.fixture
def dispatching(engines, configure):
    """Gives the engines of `router`, `drafter` and `reasoner`, and a gateway on which `auto` chooses between them."""

    async def start(timeout=30, sections=None, **router):
        lanes = {"router": await engines(**{"answer": REASONER} | router)} | {name: await engines() for name in CHOICES}
        auto = {"dispatch": {"ask": "router", "choices": CHOICES, "default": "drafter", "timeout": timeout}}
        routes = {name: {"lanes": [name]} for name in lanes} | {"auto": auto}
        return *lanes.values(), await configure({"lanes": lanes, "routes": routes} | (sections or {}))

    return start


@pytest.mark.parametrize("stream", [True, False])
async def test_the_chosen_route_serves_the_clients_own_request(dispatching, stream):
    router, _, reasoner, gateway = await dispatching()
    fields = {"messages": [user([{"type": "text", "text": "Prove it"}, IMAGE])], "tools": TOOLS, "tool_choice": "none"}
    reply = await gateway.chat("auto", stream=stream, **fields)
    assert (reply.whole, reply.text, reply.objects[0]["model"]) == (True, words(16), "auto")
    assert reply.headers["x-pacelane-route"] == (await gateway.record(reply))["chosen"] == reply.lane == "reasoner"
    assert {name: reasoner.requests[0].body[name] for name in fields} == fields
    question = router.requests[0].body
    assert all(phrase in json.dumps(question["messages"]) for phrase in ("Prove it", *CHOICES.values()))
    assert question["response_format"]["json_schema"]["schema"]["properties"]["route"]["enum"] == list(CHOICES)
    assert "tools" not in question and "base64" not in json.dumps(question)


@pytest.mark.parametrize(
    "router",
    [
        *(
            {"answer": text}
            for text in ("", "Hmm", "[]", '{"route": "router"}', '{"route": "auto"}', '{"route": ["reasoner"]}')
        ),
        {"fault": Fault("status")},
        {"fault": Fault("status", status=400)},
        {"fault": Fault("cut", after=1)},
        {"fault": Fault("hang"), "timeout": 0.2},
    ],
    ids=str,
)
async def test_any_failure_means_the_default(dispatching, router):
    router, *_, gateway = await dispatching(**router)
    reply = await gateway.chat("auto")
    assert (reply.whole, reply.headers["x-pacelane-route"]) == (True, "drafter")
    await until(lambda: router.active == 0)


async def test_the_deadline_covers_waiting_for_a_busy_router(dispatching):
    *_, gateway = await dispatching(timeout=0.2, slots=1, fault=Fault("hang", after=1))
    async with gateway.running("router"), asyncio.timeout(30):
        assert (await gateway.chat("auto")).lane == "drafter"
        await gateway.until_queued(0)


@pytest.mark.parametrize("text", ["word ", "7", "龙"])
async def test_the_router_reads_an_excerpt_that_fits_its_context(dispatching, text):
    *_, reasoner, gateway = await dispatching(context=512)
    assert (await gateway.chat("auto", text * 5000)).lane == "reasoner"
    assert reasoner.requests[0].body["messages"] == [user(text * 5000)]


async def test_a_conversation_stays_with_its_first_choice(dispatching):
    router, *_, gateway = await dispatching()
    system = {"role": "system", "content": "You are helpful"}
    first = await gateway.chat("auto", messages=[system, user("Prove it")])
    router.answer = '{"route": "drafter"}'
    later = [system, user("Prove it"), {"role": "assistant", "content": first.text}, user("Thanks")]
    assert (await gateway.chat("auto", messages=later)).lane == "reasoner"
    assert (await gateway.chat("auto", messages=[system, user("Edit it")])).lane == "drafter"


async def test_a_requests_floor_is_for_its_answer_and_not_for_the_router(dispatching):
    *_, gateway = await dispatching(slowdown=50)
    reply = await gateway.chat("auto@30")
    assert (reply.lane, (await gateway.record(reply))["floor"]) == ("reasoner", 30)


async def test_the_right_to_the_outer_route_is_enough(dispatching):
    *_, gateway = await dispatching(sections={"keys": {"k": {"key": "k", "admin": True, "routes": ["auto"]}}})
    assert [(await gateway.chat(model)).status for model in ("auto", "reasoner")] == [200, 403]


async def test_leaving_stops_the_router_and_starts_nothing(dispatching):
    router, drafter, reasoner, gateway = await dispatching(timeout=600, fault=Fault("hang"))
    request = asyncio.create_task(gateway.chat("auto"))
    await until(lambda: router.active)
    await leave(request)
    await until(lambda: not router.active)
    await gateway.until_idle()
    assert drafter.requests + reasoner.requests == []


async def test_an_api_that_it_cannot_serve_is_a_clear_400(dispatching):
    *_, gateway = await dispatching()
    reply = await gateway.post("/v1/embeddings", {"model": "auto", "input": "Hi"})
    assert (reply.status, "chat" in reply.error["message"]) == (400, True)


async def test_the_question_does_not_wait_for_the_keys_limit_of_streams(dispatching):
    keys = {"k": {"key": "k", "admin": True, "max_streams": 1}}
    router, drafter, _, gateway = await dispatching(timeout=600, sections={"keys": keys})
    drafter.fault = Fault("hang", after=1)
    async with gateway.running("drafter"):
        waiter = asyncio.create_task(gateway.chat("auto"))
        await gateway.until_queued(1)
        assert ((await gateway.status())["queue"][0]["route"], len(router.requests)) == ("reasoner", 1)
    assert (await waiter).lane == "reasoner"


@pytest.mark.parametrize(
    ("router", "cause"),
    [
        ({}, None),
        ({"answer": "Hmm"}, "invalid"),
        ({"fault": Fault("status")}, "refused"),
        ({"fault": Fault("hang"), "timeout": 0.2}, "timeout"),
    ],
)
async def test_the_record_says_why_the_default_was_taken(dispatching, router, cause):
    *_, gateway = await dispatching(**router)
    assert (await gateway.record(await gateway.chat("auto")))["defaulted"] == cause


@pytest.mark.parametrize("stream", [True, False])
async def test_conversations_that_open_alike_keep_their_own_choices(dispatching, stream):
    router, drafter, reasoner, gateway = await dispatching()
    drafter.answer, reasoner.answer = "A draft", "A proof"
    first = await gateway.chat("auto", "Help", stream=stream)
    router.answer = '{"route": "drafter"}'
    second = await gateway.chat("auto", "Help", stream=stream)
    for reply, lane in [(first, "reasoner"), (second, "drafter")]:
        later = [user("Help"), {"role": "assistant", "content": reply.text}, user("More")]
        assert reply.lane == (await gateway.chat("auto", messages=later)).lane == lane
    assert len(router.requests) == 2
