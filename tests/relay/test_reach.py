"""A client with a key gets from an engine only what its key and its route allow."""

import json

import pytest

from gateway.config.models import Route
from gateway.domain import Refusal
from gateway.protocols import PROTOCOLS
from gateway.relay.reach import has_media_urls, keep_from_engine
from gateway.relay.settings import apply
from tests.harness import CHAT, user

pytestmark = pytest.mark.virtual_clock

KEYS = {"night": {"key": "a-secret-of-the-night", "priority": "low"}, "ops": {"key": "a-secret", "admin": True}}
KEY = {"authorization": "Bearer a-secret-of-the-night"}
PIXELS = "data:image/png;base64,iVBORw0KGgo="
ASKED = {
    CHAT: {"messages": [user("Hi")]},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/messages": {"messages": [user("Hi")], "max_tokens": 5},
    "/v1/messages/count_tokens": {"messages": [user("Hi")]},
    "/v1/responses": {"input": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Ho"]},
    "/api/chat": {"messages": [user("Hi")]},
    "/api/generate": {"prompt": "Hi"},
}


def parsed(path, **fields):
    return PROTOCOLS[path.removeprefix("/v1/")](json.dumps({"model": "chat"} | ASKED[path] | fields).encode())


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def block(url, kind="image"):
    return {"type": kind, "source": {"type": "url", "url": url}}


def chat_with(*parts):
    return {"messages": [user(list(parts))]}


async def test_no_api_lets_a_key_set_the_engines_priority(engines, front):
    gateway = await front(engine := await engines(dialect="vllm"), keys=KEYS)
    for path, asked in ASKED.items():
        reply = await gateway.post(path, {"model": "chat", "priority": -100} | asked, KEY)
        assert reply.status == 400 and "x-pacelane-priority" in str(reply.json), path
    reply = await gateway.post("/api/chat", {"model": "chat", "options": {"id_slot": 1}} | ASKED[CHAT], KEY)
    assert reply.status == 400 and "options.id_slot" in reply.json["error"]
    assert not engine.requests


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"id_slot": 0}, "id_slot"),
        ({"slot_id": 2}, "slot_id"),
        ({"Priority": "-1"}, "priority"),
        ({"n_cmpl": 8}, "n_cmpl"),
        ({"lora": [{"id": 1, "scale": 1}]}, "lora"),
        ({"lora_path": "theirs"}, "lora_path"),
        ({"kv_transfer_params": {"do_remote_prefill": True}}, "kv_transfer_params"),
        ({"rid": ""}, "rid"),
        ({"MODEL": "theirs"}, "model"),
        ({"me\u017f\u017fages": []}, "messages"),
        ({"Max_Tokens": 9999}, "max_tokens"),
        ({"extra_params": {"id_slot": 3}}, "extra_params.id_slot"),
        ({"extra_params": {"messages": []}}, "extra_params.messages"),
    ],
)
def test_a_field_that_reaches_past_the_gateway_is_refused_by_name(fields, param):
    with pytest.raises(Refusal) as raised:
        keep_from_engine(parsed("/v1/messages", **fields))
    assert (raised.value.status, raised.value.param) == (400, param)


async def test_a_route_sets_them_and_an_engines_default_does_not_undo_that(engines, front):
    engine = await engines()
    gateway = await front(engine, keys=KEYS, defaults={"priority": 10}, overrides={"lora": [{"id": 1, "scale": 1}]})
    neutral = {"priority": 0, "id_slot": -1, "extra_params": {"lora": [], "min_p": 0.1}}
    assert (await gateway.post("/v1/messages", {"model": "chat"} | ASKED["/v1/messages"] | neutral, KEY)).status == 200
    sent = engine.requests[-1].body
    assert (sent["priority"], sent["lora"], sent["extra_params"]) == (
        10,
        [{"id": 1, "scale": 1}],
        {"min_p": 0.1, "n_cache_reuse": 0, "cache_prompt": False},
    )
    assert "id_slot" not in sent


def test_extra_params_do_not_lift_a_routes_ceiling_or_overrides():
    request = parsed("/v1/messages", extra_params={"n_predict": -1, "max_tokens": 3, "top_k": 1, "seed": 4})
    sent = apply(Route(max_tokens=7, overrides={"top_k": 20}), request).body["extra_params"]
    assert json.loads(bytes(sent)) == {"n_predict": 7, "max_tokens": 3, "top_k": 20, "seed": 4}


async def test_with_no_keys_everything_passes(engines, front):
    gateway = await front(engine := await engines())
    asked = chat_with(image(f"{engine.url}/scan.png")) | {"priority": -1, "id_slot": 0}
    assert (await gateway.chat("chat", **asked)).status == 200
    assert engine.requests[-1].body.items() >= asked.items()


def with_media_at(url):
    result = {"type": "tool_result", "tool_use_id": "t", "content": [block(url)]}
    output = {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_image", "image_url": url}]}
    parts = [
        image(url),
        {"type": "image_url", "image_url": url},
        {"image_url": url},
        {"type": "tool_use", "uuid": "u", "video_url": {"url": url}},
        {"type": "audio_url", "audio_url": {"url": url}},
        {"type": "input_audio", "input_audio": {"data": url, "format": "wav"}},
        {"type": "input_video", "input_video": {"url": url}},
        {"type": "file", "file": {"file_data": url}},
    ]
    return [
        *((CHAT, chat_with(part)) for part in parts),
        ("/v1/messages", chat_with(block(url, "document"))),
        ("/v1/messages", chat_with(result)),
        ("/v1/messages/count_tokens", chat_with(block(url))),
        ("/v1/responses", {"input": [user([{"type": "input_file", "file_url": url}])]}),
        ("/v1/responses", {"input": [output]}),
        ("/v1/embeddings", {"input": [{"text": "Hi", "image": url}]}),
        ("/v1/embeddings", chat_with(image(url))),
        ("/v1/rerank", {"documents": {"content": [image(url)]}}),
        ("/v1/rerank", {"query": [image(url)]}),
    ]


async def test_a_media_url_is_refused_on_every_api(engines, front, tmp_path):
    gateway = await front(engine := await engines(), keys=KEYS)
    url = f"{engine.url}/scan.png"
    cases = [*with_media_at(url), *with_media_at((tmp_path / "scan.png").as_uri())]
    cases += [(CHAT, chat_with(image(str(tmp_path / "scan.png")))), ("/api/generate", {"images": [url]})]
    cases += [("/api/chat", {"messages": [user("Hi") | {"images": [url]}]})]
    for path, fields in cases:
        reply = await gateway.post(path, {"model": "chat"} | ASKED[path] | fields, KEY)
        assert reply.status == 400 and "media_urls" in str(reply.json), (path, fields)
    assert not engine.requests


async def test_media_that_is_sent_along_and_addresses_that_are_only_text_pass(engines):
    url = (await engines()).url
    parts = [
        {"type": "text", "text": url},
        {"type": "tool_use", "id": "t", "name": "look", "input": {"image_url": url}},
        {"type": "search_result", "source": url, "content": []},
        {"type": "document", "source": {"type": "text", "data": f"{url} is down"}},
        {"type": "input_audio", "input_audio": {"data": "UklGRg==", "format": "wav"}},
        {"image": "scan.png", "file": "a: b"},
    ]
    for path, fields in [*with_media_at(PIXELS), ("/v1/messages", chat_with(*parts))]:
        assert not await has_media_urls(parsed(path, **fields)), fields


@pytest.mark.parametrize(
    ("route", "status"),
    [
        ({"lanes": ["a"], "media_urls": True}, 200),
        ({"steps": [{"route": "open"}]}, 200),
        ({"steps": [{"route": "closed"}], "media_urls": True}, 200),
        ({"steps": [{"route": "closed"}]}, 400),
        ({"steps": [{"route": "open"}, {"route": "closed"}]}, 400),
        ({"dispatch": {"ask": "closed", "choices": {"open": "all"}, "default": "open"}}, 200),
        ({"dispatch": {"ask": "open", "choices": {"closed": "all"}, "default": "closed"}}, 400),
        ({"dispatch": {"ask": "open", "choices": {"open": "little"}, "default": "closed"}}, 400),
    ],
)
async def test_a_route_may_allow_media_urls_for_itself_and_its_parts(engines, configure, route, status):
    engine = await engines()
    routes = {"open": {"lanes": ["a"], "media_urls": True}, "closed": {"lanes": ["a"]}, "chat": route}
    gateway = await configure({"lanes": {"a": {"url": engine.url}}, "routes": routes, "keys": KEYS})
    reply = await gateway.chat("chat", headers=KEY, **chat_with(image(f"{engine.url}/scan.png")))
    assert reply.status == status
    assert any("scan.png" in str(request.body) for request in engine.requests) == (status == 200)
