"""A route's `defaults`, `overrides` and `max_tokens`, and `other_models`."""

import json

import pytest

from gateway.config.models import Route
from gateway.protocols import PROTOCOLS
from gateway.relay.settings import apply
from tests.harness import user

pytestmark = pytest.mark.virtual_clock

ASKED = {
    "chat/completions": {"messages": [user("Hi")]},
    "completions": {"prompt": "Hi"},
    "messages": {"messages": [user("Hi")], "max_tokens": 999},
    "responses": {"input": "Hi"},
    "embeddings": {"input": "Hi"},
}


def applied(route, api="chat/completions", **fields):
    request = apply(Route(**route), PROTOCOLS[api](json.dumps({"model": "m"} | ASKED[api] | fields).encode()))
    return request, {name: json.loads(bytes(raw)) for name, raw in request.body.items()}


def test_defaults_fill_in_and_overrides_win_field_by_field():
    route = {
        "defaults": {"top_k": 20, "top_p": 0.5, "min_p": 0.1, "kw": {"a": 1, "b": 1}},
        "overrides": {"kw": {"c": 3}},
    }
    _, body = applied(route, top_k=0, top_p=None, kw={"b": 2, "c": 2})
    assert (body["top_k"], body["top_p"], body["min_p"], body["kw"]) == (0, 0.5, 0.1, {"a": 1, "b": 2, "c": 3})


@pytest.mark.parametrize("api", ASKED)
def test_the_ceiling_holds_on_every_api(api):
    request, body = applied({"max_tokens": 7}, api)
    limits = [body[name] for name in ("max_tokens", "max_output_tokens") if name in body]
    assert (request.max_tokens, limits) == ((0, []) if api == "embeddings" else (7, [7]))


@pytest.mark.parametrize(
    ("route", "asked", "sent"),
    [
        ({"max_tokens": 7}, {"max_completion_tokens": 3}, 3),
        ({"max_tokens": 7}, {"max_tokens": 3, "n_predict": -1}, 3),
        ({"max_tokens": 7}, {"n_predict": 500}, 7),
        ({"defaults": {"max_tokens": 5}}, {"max_completion_tokens": 9}, 9),
        ({"overrides": {"max_output_tokens": 9}, "max_tokens": 7}, {"max_tokens": 2}, 7),
    ],
)
def test_a_limit_is_one_setting_under_all_its_names(route, asked, sent):
    _, body = applied(route, **asked)
    assert {body[name] for name in ("max_tokens", *asked)} == {sent}


def test_also_under_a_name_from_another_api():
    assert applied({"max_tokens": 7}, "responses", n_predict=1000)[1]["n_predict"] == 7


async def test_the_lane_gets_them_with_their_types(engines, serve):
    engine = await engines()
    gateway = await serve(f"""
lanes:
  a: {{url: "{engine.url}"}}
routes:
  chat:
    lanes: [a]
    defaults: {{temperature: 0.60, top_k: 20, stop: ["1", END]}}
    overrides: {{chat_template_kwargs: {{enable_thinking: False}}}}
    max_tokens: 7
""")
    reply = await gateway.chat("chat", stream=True, max_tokens=100)
    sent = engine.requests[-1].body
    assert (sent["temperature"], sent["top_k"], sent["stop"], sent["max_tokens"]) == (0.6, 20, ["1", "END"], 7)
    assert sent["chat_template_kwargs"] == {"enable_thinking": False}
    assert reply.status == 200


@pytest.mark.parametrize("fields", [{"stream": True}, {"model": "x"}, {"max_tokens": "many"}, {"n_predict": 0}])
def test_fields_that_would_break_the_client_are_refused(fields):
    with pytest.raises(ValueError, match=next(iter(fields))):
        Route(overrides=fields)


@pytest.mark.parametrize(("more", "listed"), [({}, ["chat"]), ({"other_models": {"max_tokens": 3}}, ["chat", "other"])])
async def test_other_models_offers_what_no_route_names(engines, serve, more, listed):
    named, other, clashing = [await engines(models=[name]) for name in ("named", "other", "chat")]
    lanes = {"a": {"url": named.url}, "b": {"url": other.url}, "c": {"url": clashing.url}}
    lanes["twin"] = {"url": (await engines(models=["named"])).url}
    gateway = await serve({"lanes": lanes, "routes": {"chat": {"lanes": ["a"]}}} | more)
    assert [card["id"] for card in (await gateway.get("/v1/models")).json["data"]] == listed
    assert (await gateway.chat("chat")).headers["x-pacelane-lane"] == "a"
    assert (await gateway.chat("other")).status == (200 if more else 404)
    assert [request.body["max_tokens"] for request in other.requests[-1:]] == ([3] if more else [])
