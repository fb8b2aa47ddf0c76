"""A request's tools reach a model that can call them, or it gets an error. llama.cpp by itself would drop them."""

import asyncio
import json

import pytest

from gateway.domain import Facts, Feature
from gateway.engines.llamacpp import respell_for_llama_cpp, with_props
from gateway.engines.llamacpp_tools import TRIAL_TOOL
from tests.engines.test_servers import asked, llama_swap, page, props

pytestmark = pytest.mark.virtual_clock

MESSAGES = [{"role": "user", "content": "Weather in Rome?"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
BODIES = {
    "chat/completions": {"messages": MESSAGES, "tools": [{"type": "function", "function": FUNCTION}]},
    "responses": {"input": "Weather in Rome?", "tools": [{"type": "function", **FUNCTION}]},
    "messages": {"messages": MESSAGES, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": {}}]},
}
BODIES["messages/count_tokens"] = BODIES["messages"]
NOTICED = 10  # seconds, in which a server is checked several times


def template(has_tools):
    return props(1, 4096, chat_template_caps={"supports_tools": has_tools, "supports_tool_calls": has_tools})


async def ask(gateway, path, choice):
    return await gateway.post(f"/v1/{path}", {"model": "chat", **BODIES[path], "tool_choice": choice})


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        ("chat/completions", None),
        ("chat/completions", "auto"),
        ("responses", None),
        ("messages", {"type": "auto"}),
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
async def test_tools_are_refused_where_no_lane_can_call_them(engines, front, path, choice):
    reply = await ask(await front(await engines(abilities=frozenset())), path, choice)
    assert reply.status == 400
    assert "does not serve tool calls" in json.dumps(reply.json)


@pytest.mark.parametrize(
    ("path", "choice"),
    [
        ("chat/completions", "none"),
        ("responses", "none"),
        ("messages", {"type": "none"}),
        ("messages/count_tokens", {"type": "any"}),
    ],
)
async def test_a_request_that_allows_no_call_is_served_there(engines, front, path, choice):
    assert (await ask(await front(await engines(abilities=frozenset())), path, choice)).status == 200


async def test_a_lane_with_tools_is_asked_for_the_call(engines, front):
    gateway = await front(await engines(abilities=frozenset()), await engines())
    assert (await ask(gateway, "chat/completions", "required")).status == 200


async def test_a_route_may_have_its_tools_ignored(engines, front):
    gateway = await front(await engines(abilities=frozenset()), defaults={"tool_choice": "none"})
    assert (await ask(gateway, "chat/completions", None)).status == 200


@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_an_older_build_that_has_its_own_way_to_call_tools_is_asked_to(engines, front, choice):
    engine = await engines(abilities=frozenset(), version="old")
    assert (await ask(await front(engine), "chat/completions", choice)).status == 200
    assert len(asked(engine, "/apply-template")) == 2  # with tools and without, however many checks there have been


async def test_a_lane_whose_template_lists_the_tools_still_comes_first(engines, front):
    gateway = await front(await engines(abilities=frozenset(), version="old"), fallback=[await engines()])
    assert (await ask(gateway, "chat/completions", "auto")).lane == "b"


@pytest.mark.parametrize(("prompt", "status"), [("Hello", 400), (f"Call {TRIAL_TOOL}", 200)])
async def test_behind_llama_swap_too_the_prompt_decides(engines, front, prompt, status):
    scripts = llama_swap(a="ready") | template(has_tools=False)
    scripts["/upstream/a/apply-template"] = page({"prompt": prompt})
    gateway = await front({"url": await engines(dialect="openai", model="a", scripts=scripts), "model": "a"})
    assert (await ask(gateway, "chat/completions", "auto")).status == status


@pytest.mark.parametrize(("abilities", "status"), [(frozenset(), 400), (frozenset({"tools"}), 200)])
async def test_a_routers_model_is_loaded_to_see_whether_it_has_tools(engines, front, abilities, status):
    engine = await engines(router=True, preloaded=False, abilities=abilities)
    assert (await ask(await front(engine), "chat/completions", "auto")).status == status


async def test_so_is_one_behind_llama_swap(engines, front):
    engine = await engines(dialect="openai", model="a", scripts=llama_swap() | template(has_tools=False))
    assert (await ask(await front({"url": engine, "model": "a"}), "chat/completions", "auto")).status == 400


async def test_a_routers_model_that_has_been_given_tools_while_unloaded_is_not_refused_from_memory(engines, front):
    gateway = await front(engine := await engines(router=True, abilities=frozenset()))
    assert (await ask(gateway, "chat/completions", "auto")).status == 400
    engine.unload()
    engine.abilities = frozenset({"tools"})
    await asyncio.sleep(NOTICED)
    assert (await ask(gateway, "chat/completions", "auto")).status == 200


@pytest.mark.parametrize(("has_tools", "status"), [(True, 200), (False, 400)])
async def test_nor_is_one_behind_llama_swap(engines, front, has_tools, status):
    engine = await engines(dialect="openai", model="a", scripts=llama_swap(a="ready") | template(has_tools=False))
    gateway = await front({"url": engine, "model": "a"})
    assert (await ask(gateway, "chat/completions", "auto")).status == 400
    engine.scripts |= llama_swap() | template(has_tools)
    await asyncio.sleep(NOTICED)
    assert (await ask(gateway, "chat/completions", "auto")).status == status


@pytest.mark.parametrize(("version", "status"), [("old", 200), ("new", 400)])
async def test_a_sleeping_model_is_woken_for_its_trial_by_a_request_and_not_by_a_check(engines, front, version, status):
    gateway = await front(engine := await engines(abilities=frozenset(), version=version, preloaded=False))
    await asyncio.sleep(NOTICED)
    assert not engine.loaded
    assert (await ask(gateway, "chat/completions", "auto")).status == status


async def test_a_trial_that_llama_swap_turned_away_is_made_again(engines, front):
    scripts = llama_swap(a="ready") | template(has_tools=False) | {"/upstream/a/apply-template": page({}, 429)}
    engine = await engines(dialect="openai", model="a", scripts=scripts)
    gateway = await front({"url": engine, "model": "a"})
    engine.scripts["/upstream/a/apply-template"] = page({"prompt": f"Call {TRIAL_TOOL}"})
    await asyncio.sleep(NOTICED)
    assert (await ask(gateway, "chat/completions", "auto")).status == 200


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
