"""Servers that cut a long prompt and answer 200 are sent none that they would cut, and every one that fits."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from hypothesis import given
from hypothesis import strategies as st

from gateway.relay.bounding import parts_of
from tests.harness import TOOLS, user

pytestmark = pytest.mark.virtual_clock

CONTEXT = 4096
TEMPLATE = 4  # tokens for each message


def numbers(count):
    """Each is one token to these servers, and nearly five by the cautious estimate."""
    return " ".join(str(1000 + number) for number in range(count))


def rendered(body):
    return body.get("prompt") or " ".join("tag " * TEMPLATE + message["content"] for message in body["messages"])


class Cutter:
    """A server with one model, `m`, in which a word is a token. It notes each prompt that it cuts."""

    owner = ""
    natural_length = 5

    def __init__(self):
        self.loaded, self.cuts, self.answered, self.asked = True, 0, [], []

    def pages(self, body):
        return {}

    def limit(self, body):
        return body.get("max_tokens") or 10**6

    def room_kept(self, body):
        return 1

    def finish(self, at_limit):
        return "length" if at_limit else "stop"

    async def handle(self, request):
        body = await request.json() if request.can_read_body else {}
        self.asked.append(request.path)
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m", "owned_by": self.owner}]})
        if request.path.endswith("/completions"):
            return self.answer(body)
        page = self.pages(body).get(request.path)
        return web.json_response(page()) if page else web.Response(status=404)

    def answer(self, body):
        self.loaded, prompt = True, len(rendered(body).split())
        written = min(self.natural_length, self.limit(body))
        if prompt + max(self.room_kept(body), written) > CONTEXT:
            self.cuts, prompt = self.cuts + 1, min(prompt, CONTEXT - 100)
        self.answered.append(body)
        usage = {"prompt_tokens": prompt, "completion_tokens": written}
        finish, message = self.finish(written == self.limit(body)), {"role": "assistant", "content": " w" * written}
        if not body.get("stream"):
            choice = {"index": 0, "message": message, "text": message["content"], "finish_reason": finish}
            return web.json_response({"choices": [choice], "usage": usage})
        event = {"id": "c", "choices": [{"index": 0, "delta": message, "finish_reason": finish}], "usage": usage}
        return web.Response(text=f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


class LmStudio(Cutter):
    owner = "organization_owner"

    def pages(self, body):
        instances = [{"id": "m", "config": {"context_length": CONTEXT}}] * self.loaded
        return {"/api/v1/models": lambda: {"models": [{"key": "m", "loaded_instances": instances}]}}


class OldLmStudio(LmStudio):
    def pages(self, body):
        state = {"state": "loaded", "loaded_context_length": CONTEXT} if self.loaded else {"state": "not-loaded"}
        return {"/api/v0/models": lambda: {"data": [{"id": "m", "type": "llm", **state}]}}


class Kobold(Cutter):
    owner = "koboldcpp"

    def pages(self, body):
        return {
            "/api/extra/true_max_context_length": lambda: {"value": CONTEXT},
            "/api/extra/tokencount": lambda: {"value": len(body["prompt"].split())},
            "/props": lambda: {"id_task": -1, "total_slots": 1, "default_generation_settings": {"n_ctx": CONTEXT}},
        }

    def limit(self, body):
        return min(body.get("max_tokens") or 1024, int(CONTEXT * 0.8))

    room_kept = limit


class IkLlama(Cutter):
    def pages(self, body):
        return {
            "/props": lambda: {"system_prompt": "", "default_generation_settings": {"n_ctx": CONTEXT}},
            "/apply-template": lambda: {"prompt": rendered(body)},
            "/tokenize": lambda: {"tokens": [1] * len(body["content"].split())},
        }

    def finish(self, at_limit):
        return "stop"


def behind_llama_swap(kind, own_props=True):
    class Swapped(kind):
        owner = "llama-swap"

        def pages(self, body):
            def loading(page):
                return lambda: setattr(self, "loaded", True) or page()

            pages = {f"/upstream/m{path}": loading(page) for path, page in super().pages(body).items()}
            running = {"running": [{"model": "m", "state": "ready", "cmd": "server"}] * self.loaded}
            return pages | {"/running": lambda: running} | ({"/props": pages["/upstream/m/props"]} if own_props else {})

    return Swapped


SWAPPED_IK, SWAPPED_KOBOLD = behind_llama_swap(IkLlama), behind_llama_swap(Kobold)
KINDS = {
    "LM Studio": LmStudio,
    "LM Studio 0.3": OldLmStudio,
    "koboldcpp": Kobold,
    "ik_llama.cpp behind llama-swap": SWAPPED_IK,
    "ik_llama.cpp behind an older llama-swap": behind_llama_swap(IkLlama, own_props=False),
    "koboldcpp behind llama-swap": SWAPPED_KOBOLD,
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
warm_and_cold = pytest.mark.parametrize("loaded", [True, False], ids=["loaded", "cold"])


@pytest.fixture
async def start():
    """`await start(kind)` gives such a server and its lane."""
    listeners = []

    async def run(kind, loaded=True):
        server, app = kind(), web.Application()
        server.loaded = loaded
        app.router.add_route("*", "/{path:.*}", server.handle)
        listeners.append(listener := TestServer(app))
        await listener.start_server()
        return server, {"url": f"http://127.0.0.1:{listener.port}"}

    yield run
    for listener in listeners:
        await listener.close()


@every_kind
@warm_and_cold
async def test_a_prompt_that_would_be_cut_is_refused(start, front, kind, loaded):
    server, lane = await start(kind, loaded)
    reply = await (await front(lane)).chat("chat", "a " * (CONTEXT + 10))
    assert (reply.code, server.cuts) == ("context_length_exceeded", 0)


@every_kind
async def test_it_goes_to_a_lane_that_holds_it(start, engines, front, kind):
    server, lane = await start(kind)
    reply = await (await front(lane, fallback=[await engines()])).chat("chat", "a " * (CONTEXT + 10))
    assert (reply.whole, reply.lane, server.cuts) == (True, "b", 0)


@every_kind
@warm_and_cold
async def test_a_prompt_that_fits_is_served_though_the_cautious_estimate_does_not(start, front, kind, loaded):
    server, lane = await start(kind, loaded)
    reply = await (await front(lane)).chat("chat", numbers(1100))
    assert (reply.whole, reply.finish_reason, server.cuts) == (True, "stop", 0)


@every_kind
async def test_a_prompt_may_fill_nearly_all_the_context(start, front, kind):
    server, lane = await start(kind)
    reply = await (await front(lane)).chat("chat", "a " * int(CONTEXT * 0.95))
    assert (reply.whole, server.cuts) == (True, 0)


@every_kind
@pytest.mark.parametrize("prompt", ["a " * 3700, "river " * 1000], ids=["counted", "estimated"])
async def test_an_answer_ends_before_it_pushes_the_prompt_out(start, front, kind, prompt):
    server, lane = await start(kind)
    gateway = await front(lane)
    server.natural_length = CONTEXT
    reply = await gateway.chat("chat", prompt, tools=TOOLS)
    assert (reply.finish_reason, server.cuts) == ("length", 0)


@pytest.mark.parametrize("kind", [Kobold, SWAPPED_KOBOLD])
@pytest.mark.parametrize("limit", [{}, {"max_tokens": 2000}, {"max_completion_tokens": 32000}])
async def test_koboldcpp_is_given_no_limit_for_which_it_would_cut_the_prompt(start, front, kind, limit):
    server, lane = await start(kind)
    reply = await (await front(lane)).chat("chat", "a " * 3300, stream=True, **limit)
    assert (reply.whole, server.cuts) == (True, 0)


@every_kind
async def test_a_short_request_is_sent_as_it_is_and_not_counted(start, front, kind):
    server, lane = await start(kind)
    assert (await (await front(lane)).chat("chat", "Hello", stream=True)).whole
    assert "max_tokens" not in next(body for body in server.answered if "Hello" in rendered(body))
    assert not [path for path in server.asked if "token" in path or path == "/v1/completions"]


async def test_lm_studio_does_not_read_a_conversation_twice_at_each_turn(start, front):
    server, lane = await start(LmStudio)
    gateway, messages = await front(lane), [user("river " * 2400)]
    assert (await gateway.chat("chat", messages=messages)).whole
    assert "/v1/completions" in server.asked
    server.asked.clear()
    messages += [{"role": "assistant", "content": "Noted."}, user("Go on.")]
    assert (await gateway.chat("chat", messages=messages)).whole
    assert "/v1/completions" not in server.asked


@pytest.mark.parametrize("kind", [LmStudio, Kobold])
@pytest.mark.parametrize(("settings", "status"), [({}, 200), ({"context": CONTEXT}, 400)])
async def test_with_its_pages_hidden_a_server_is_held_to_the_lanes_context(start, front, kind, settings, status):
    _, lane = await start(type("Hidden", (kind,), {"pages": Cutter.pages}))
    assert (await (await front(lane | settings)).chat("chat", "river " * (CONTEXT + 10))).status == status


@warm_and_cold
async def test_an_lm_studio_that_tells_no_context_still_serves(start, front, loaded):
    class Untold(LmStudio):
        def pages(self, body):
            card = {"id": "m", "type": "llm", "state": "loaded" if self.loaded else "not-loaded"}
            return {"/api/v0/models": lambda: {"data": [card]}}

    _, lane = await start(Untold, loaded)
    assert (await (await front(lane)).chat("chat", "Hello")).whole


async def test_lm_studio_is_not_trusted_to_load_a_model_with_the_lanes_context(start, front):
    server, lane = await start(LmStudio, loaded=False)
    reply = await (await front(lane | {"context": 8 * CONTEXT})).chat("chat", "a " * (CONTEXT + 10))
    assert (reply.code, server.cuts) == ("context_length_exceeded", 0)


@warm_and_cold
@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("hidden", [(), ("/running",)], ids=["usual", "no list of what runs"])
async def test_a_plain_server_behind_llama_swap_is_not_asked_what_it_is_at_each_request(
    start, front, loaded, status, hidden
):
    class Plain(Cutter):
        owner = "llama-swap"

        async def handle(self, request):
            if request.path.endswith("/props"):
                self.loaded = True
                self.asked.append("/props")
                return web.Response(status=status)
            return await super().handle(request)

        def pages(self, body):
            running = {"running": [{"model": "m", "state": "ready", "cmd": "server"}] * self.loaded}
            return {} if hidden else {"/running": lambda: running}

    server, lane = await start(Plain, loaded)
    gateway = await front(lane)
    assert (await gateway.chat("chat", "Hello")).whole
    server.asked.clear()
    assert (await gateway.chat("chat", "Hello")).whole
    assert "/props" not in server.asked


@given(st.text(), st.integers(4, 20))
def test_parts_make_up_the_text_and_none_is_too_long(text, most_bytes):
    parts = list(parts_of(text, most_bytes))
    assert "".join(parts) == text
    assert all(len(part.encode()) <= most_bytes for part in parts)
