"""A request that allows only a tool call gets one, or an error, where llama.cpp by itself would answer in prose."""

import json

import pytest

from gateway.domain import Facts, Feature
from gateway.engines.llamacpp import respell_for_llama_cpp, with_props

MESSAGES = [{"role": "user", "content": "Weather in Rome?"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
BODIES = {
    "chat/completions": {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]},
    "responses": {"input": "Weather in Rome?", "tools": [{"type": "function", **FUNCTION}]},
    "messages": {"messages": MESSAGES, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": {}}]},
}
BODIES["messages/count_tokens"] = BODIES["messages"]


async def ask(gateway, path, choice):
    return await gateway.post(f"/v1/{path}", {"model": "chat", **BODIES[path], "tool_choice": choice})


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        ("chat/completions", "required"),
        ("chat/completions", {"type": "function", "function": {"name": "weather"}}),
        ("chat/completions", {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": []}}),
        ("responses", "required"),
        ("responses", {"type": "function", "name": "weather"}),
        ("responses", {"type": "allowed_tools", "mode": "required", "tools": []}),
        ("messages", {"type": "any"}),
        ("messages", {"type": "tool", "name": "weather"}),
    ],
)
async def test_a_required_call_is_refused_where_no_lane_can_make_one(engines, front, path, choice):
    reply = await ask(await front(await engines(abilities=frozenset())), path, choice)
    assert reply.status == 400
    assert "does not serve a required tool call" in json.dumps(reply.json)


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        ("chat/completions", None),
        ("chat/completions", "auto"),
        ("chat/completions", "none"),
        ("chat/completions", {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}),
        ("messages", {"type": "auto"}),
        ("messages/count_tokens", {"type": "any"}),
    ],
)
async def test_a_request_that_needs_no_call_is_served_there(engines, front, path, choice):
    assert (await ask(await front(await engines(abilities=frozenset())), path, choice)).status == 200


async def test_a_lane_with_tools_is_asked_for_the_call(engines, front):
    gateway = await front(await engines(abilities=frozenset()), await engines())
    assert (await ask(gateway, "chat/completions", "required")).status == 200


def test_a_template_that_has_calls_but_lists_no_tools_can_be_made_to_call():
    props = {"chat_template_caps": {"supports_tools": False, "supports_tool_calls": True}}
    assert with_props(Facts("model", slots=1), props).lacks == {Feature.TOOLS}


@pytest.mark.parametrize(
    ("form", "choice", "sent"),
    [
        (lambda name: {"function": {"name": name}}, {"type": "function", "function": {"name": "time"}}, "required"),
        (lambda name: {"name": name}, {"type": "function", "name": "time"}, "required"),
        (lambda name: {"name": name}, {"type": "tool", "name": "time"}, {"type": "tool", "name": "time"}),
    ],
    ids=["chat", "responses", "messages"],
)
def test_llama_cpp_is_made_to_call_the_named_tool(form, choice, sent):
    body = {"tools": [form("weather"), form("time")], "tool_choice": choice}
    respell_for_llama_cpp(body, None)
    assert body == {"tools": [form("time")], "tool_choice": sent}


@pytest.mark.parametrize(
    "choice", ["required", {"type": "any"}, {"type": "function", "name": "other"}, {"function": 1}]
)
def test_a_choice_that_names_none_of_the_tools_is_left_to_the_engine(choice):
    body = {"tools": [{"name": "weather"}, 7, {}], "tool_choice": choice}
    respell_for_llama_cpp(body, None)
    assert body == {"tools": [{"name": "weather"}, 7, {}], "tool_choice": choice}
