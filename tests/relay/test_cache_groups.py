"""One key cannot tell from a reply what another has sent."""

import json

import pytest

from gateway.config.models import Config
from gateway.domain import Api
from gateway.engines.ik_llama import IkLlama
from gateway.engines.llama_swap import LlamaSwap
from gateway.engines.sglang import Sglang
from gateway.protocols.cache_counts import CountFilter
from gateway.simulator import Fault, Script
from tests.harness import CHAT, chat_config, user
from tests.relay.test_continuation import preferred, reserve

pytestmark = pytest.mark.virtual_clock

OFFER = "The offer is nine million. " * 200
CLIENTS = ("buyer", "banker", "seller", "deal")
KEYS = {
    "buyer": {"key": "the-secret-of-buyer", "cache_group": "deal"},
    "banker": {"key": "the-secret-of-banker", "cache_group": "deal"},
    "seller": {"key": "the-secret-of-seller"},
    "deal": {"key": "the-secret-of-deal"},  # only its name is the group's
    "ops": {"key": "the-secret-of-ops", "admin": True, "cache_group": "deal"},
}
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
WRITING = {
    CHAT: {"messages": [user(OFFER)]},
    "/v1/completions": {"prompt": OFFER},
    MESSAGES: {"messages": [user(OFFER)], "max_tokens": 50},
    RESPONSES: {"input": OFFER},
    "/api/chat": {"messages": [user(OFFER)]},
    "/api/generate": {"prompt": OFFER},
}
SCORING = {"/v1/embeddings": {"input": "Hi"}, "/v1/rerank": {"query": "Hi", "documents": ["Ho"]}}


def bearer(name):
    return {"authorization": f"Bearer the-secret-of-{name}"}


async def ask(gateway, name, path=CHAT, **fields):
    reply = await gateway.post(path, {"model": "chat"} | (WRITING | SCORING)[path] | fields, bearer(name))
    assert reply.status == 200, reply
    return reply


def cached(reply):
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


def salts(engine):
    return [request.body.get("cache_salt") for request in engine.requests]


async def test_llama_cpp_lends_a_prompt_only_within_a_group(engines, front):
    gateway = await front(await engines(version="new"), keys=KEYS)
    replies = [await ask(gateway, name) for name in CLIENTS]
    paths = [f"/admin/requests/{reply.headers['x-request-id']}" for reply in replies]
    found = [(await gateway.get(path, bearer("ops"))).json["cached_tokens"] for path in paths]
    assert [count > 500 for count in found] == [False, True, False, False]
    assert cached(replies[1]) == found[1]
    assert not any("prompt_tokens_details" in reply.json["usage"] for reply in replies[2:])


@pytest.mark.parametrize("path", WRITING)
async def test_a_client_cannot_turn_llama_cpps_cache_back_on(engines, front, path):
    gateway = await front(engine := await engines(version="new"), keys=KEYS)
    await ask(gateway, "buyer", path)
    wish = {"cache_prompt": True, "n_cache_reuse": 1}
    await ask(gateway, "seller", path, **wish, extra_params=wish | {"min_p": 0.1}, options=wish)
    sent = engine.requests[-1].body
    for fields in (sent, sent.get("extra_params", sent)):
        assert (fields["cache_prompt"], fields["n_cache_reuse"]) == (False, 0)
    assert path.startswith("/api") or sent["extra_params"]["min_p"] == 0.1


@pytest.mark.parametrize("path", WRITING | SCORING)
async def test_vllm_gets_a_salt_for_each_group(engines, front, path):
    gateway = await front(engine := await engines(dialect="vllm"), keys=KEYS)
    for name in CLIENTS:
        await ask(gateway, name, path)
    buyer, banker, *others = salts(engine)
    assert buyer == banker and len({buyer, *others}) == 3
    assert all(bytes.fromhex(salt) for salt in salts(engine))


async def test_a_clients_own_salt_divides_only_its_own_cache(engines, front):
    gateway = await front(engine := await engines(dialect="vllm"), keys=KEYS)
    await ask(gateway, "buyer")
    for name in ("seller", "buyer", "banker"):
        await ask(gateway, name, cache_salt=salts(engine)[0])
    assert len(set(salts(engine))) == 3 and salts(engine)[2] == salts(engine)[3]


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_continuation_has_the_same_salt(engines, front, path):
    a, b = await engines(dialect="vllm", fault=Fault("cut", after=5)), await engines(dialect="vllm")
    await ask(await front(preferred(a), reserve(b), keys=KEYS), "buyer", path, stream=True)
    assert salts(a) == salts(b) != [None] and b.requests[0].body["continue_final_message"]


async def test_steps_and_dispatch_questions_are_in_their_clients_group(engines, configure):
    config = chat_config(engine := await engines(dialect="vllm", answer="chat"), keys=KEYS)
    config["routes"] |= {
        "steps": {"steps": [{"route": "chat"}, {"route": "chat"}]},
        "auto": {"dispatch": {"ask": "chat", "choices": {"chat": "Talk", "steps": "Work"}, "default": "chat"}},
    }
    gateway = await configure(config)
    for model in ("chat", "steps", "auto"):
        await ask(gateway, "buyer", model=model)
    assert salts(engine)[0] and salts(engine) == salts(engine)[:1] * 5


@pytest.mark.parametrize("names", [(), ("ops",), ("buyer", "ops")])
async def test_one_group_changes_nothing(engines, front, names):
    a, b = await engines(dialect="vllm"), await engines(dialect="openai", extra={"timings": {"cache_n": 7}})
    keys, name = {name: KEYS[name] for name in names}, next(iter(names), "anyone")
    a.fault = Fault("cut", after=0)
    reply = await ask(await front(preferred(a), reserve(b), keys=keys), name)
    assert set(salts(a)) == {None} and reply.json["timings"] == {"cache_n": 7}


def test_a_client_with_no_key_is_in_no_keys_group():
    keys = {"keyless": {"key": "the-secret", "cache_group": "keyless"}}
    config = Config.model_validate({"lanes": {"a": {"url": "http://127.0.0.1:1"}}, "keys": keys})
    assert config.cache_group_of("", None) not in ("", config.cache_group_of("keyless", config.keys["keyless"]))


@pytest.mark.parametrize("stream", [False, True])
async def test_messages_on_llama_cpp_tells_only_the_admin_what_was_cached(engines, front, stream):
    gateway = await front(await engines(), keys=KEYS)
    first, second = [await ask(gateway, name, MESSAGES, stream=stream) for name in ("buyer", "seller")]
    cold, warm = [(each.events[0]["message"] if stream else each.json)["usage"] for each in (first, second)]
    assert cold == warm and warm["input_tokens"] > 500 and warm["cache_read_input_tokens"] == 0
    path = f"/admin/requests/{second.headers['x-request-id']}"
    assert (await gateway.get(path, bearer("ops"))).json["cached_tokens"] > 500
    assert (await gateway.get(path, bearer("seller"))).status == 403
    assert (await gateway.post("/admin/explain", {"model": "chat"} | WRITING[CHAT], bearer("seller"))).status == 403


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
@pytest.mark.parametrize("engine", [{"dialect": "openai"}, {"dialect": "vllm", "version": "old"}])
async def test_an_engine_with_no_switch_has_its_counts_withheld(engines, front, engine, path, stream):
    timings = {"cache_n": 90, "prompt_n": 10, "prompt_ms": 4.0, "predicted_ms": 5.0}
    extra = {"timings": timings, "__verbose": {"tokens_cached": 90}, "metrics": {"time_to_first_token_ms": 4.0}}
    gateway = await front(lane := await engines(**engine, extra=extra), keys=KEYS)
    options = {"stream_options": {"include_usage": True}} if stream else {}
    reply = await ask(gateway, "seller", path, stream=stream, timings_per_token=True, return_progress=True, **options)
    last = reply.events[-1] if stream else reply.json
    assert last["timings"] == {"predicted_ms": 5.0} and last["usage"]["prompt_tokens"] > 500
    assert not any(word in reply.body for word in (b"cache", b"prompt_n", b"prompt_ms", b"metrics"))
    assert "return_progress" not in lane.requests[-1].body


@pytest.mark.parametrize("stream", [False, True])
async def test_ollamas_own_counts_are_withheld(engines, front, stream):
    told = {"prompt_eval_cached_count": 90, "prompt_eval_duration": 4321, "total_duration": 4321}
    line = {"message": {"content": "Hi"}, "done": True, "prompt_eval_count": 100, "eval_count": 1, "eval_duration": 7}
    engine = await engines(dialect="ollama")
    gateway = await front(engine, keys=KEYS)
    engine.scripts["/api/chat"] = Script(
        [json.dumps(line | told).encode() + b"\n"], content_type="application/x-ndjson"
    )
    last = json.loads((await ask(gateway, "seller", "/api/chat", stream=stream)).body.splitlines()[-1])
    assert (last["prompt_eval_count"], last["eval_duration"]) == (100, 7)
    assert not any(last.get(name) == value for name, value in told.items())


def filtered(api, *events):
    data = CountFilter(api, stream=True).apply(b"".join(b"data: %b\n\n" % json.dumps(e).encode() for e in events))
    return [json.loads(line.removeprefix(b"data: ")) for line in data.split(b"\n\n")[:-1]]


@pytest.mark.parametrize("later", [{"input_tokens": 10}, {"input_tokens": 100}, {"cache_read_input_tokens": 70}])
def test_a_messages_total_stays_whichever_parts_come_again(later):
    parts = {"input_tokens": 10, "cache_read_input_tokens": 70, "cache_creation_input_tokens": 20}
    start, end = filtered(Api.MESSAGES, {"message": {"usage": parts}}, {"usage": later})
    assert start["message"]["usage"] == end["usage"] == dict.fromkeys(parts, 0) | {"input_tokens": 100}


def test_a_response_says_that_nothing_was_cached_and_keeps_its_text():
    usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 90, "cache_write_tokens": 10}}
    text = {"delta": json.dumps({"usage": usage})}
    hidden = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 0}}
    assert filtered(Api.RESPONSES, text, {"response": {"usage": usage}}) == [text, {"response": {"usage": hidden}}]


class Pages:
    """A connection to an SGLang of this version."""

    def __init__(self, version=None):
        self._pages = {"/v1/models": {"data": [{"id": "m"}]}, "/server_info": {"version": version}}

    async def json(self, path):
        return self._pages[path]


@pytest.mark.parametrize(("version", "trusted"), [("1.0.1", True), ("0.5.9", False), (None, False)])
async def test_sglang_is_salted_and_trusted_by_its_version(version, trusted):
    engine, body = Sglang(Pages(version)), {}
    await engine.survey()
    engine.keep_apart(body, Api.MESSAGES, "salt")
    assert body == {"cache_salt": "salt"} and engine.keeps_groups_apart(Api.MESSAGES) is trusted
    assert not engine.keeps_groups_apart(Api.EMBEDDINGS)


@pytest.mark.parametrize("variant", [IkLlama, LlamaSwap])
def test_llama_cpps_variants_are_not_trusted(variant):
    assert not any(map(variant(Pages()).keeps_groups_apart, Api))
