"""Which requests could be resumed on which engines, and that a resume has the prompt of the first attempt."""

import json

import pytest

from gateway.engines.ollama_parsers import joins_exactly
from gateway.engines.resuming import RESUMING, resumable_on, why_not_resumed
from gateway.protocols import Chat, Messages, Responses
from gateway.protocols.fields import encode
from gateway.protocols.ollama.requests import translate
from gateway.protocols.request import Prefix
from tests.harness import TOOLS, user

ALL = set(RESUMING)
HI = {"messages": [user("Hi")]}
BUDGET = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


def request_of(protocol, **fields):
    return protocol(json.dumps({"model": "chat"} | fields).encode())


def result(**fields):
    return {"type": "tool_result", "tool_use_id": "c", "content": "A cat"} | fields


@pytest.mark.parametrize(
    ("protocol", "fields", "engines", "named"),
    [
        (Chat, HI | {"temperature": 0.2, "tools": TOOLS, "user": "ann"}, ALL, None),
        (Chat, HI | {"seed": -1, "frequency_penalty": 0.0, "stop": [], "logprobs": False, "new": None}, ALL, None),
        (Chat, HI | {"seed": 0}, set(), "`seed`"),
        (Chat, HI | {"mirostat": 2}, set(), "`mirostat`"),
        (Chat, HI | {"include_reasoning": False}, set(), "`include_reasoning`"),
        (Chat, HI | {"some_new_sampler": 0}, set(), "`some_new_sampler`"),
        (Chat, HI | {"a name that is a sentence": 1}, set(), "an unknown field"),
        (Chat, HI | {"n": 2}, set(), "several choices"),
        (Chat, HI | {"stop": "END"}, {"llama.cpp", "ollama"}, "`stop`"),
        (Chat, HI | {"presence_penalty": 1}, {"llama.cpp", "ollama"}, "`presence_penalty`"),
        (Chat, HI | {"repetition_penalty": 1.1}, {"llama.cpp", "ollama", "vllm"}, "`repetition_penalty`"),
        (Messages, HI | BUDGET | {"metadata": {"user_id": "u"}, "context_management": {"edits": []}}, ALL, None),
        (Messages, HI | {"output_config": {"effort": "low"}}, {"llama.cpp", "vllm"}, "`output_config.effort`"),
        (Messages, HI | {"extra_params": {"min_p": 0.2}}, set(), "`extra_params`"),
        (Messages, HI | {"min_p": 0.2}, set(), "`min_p`"),
        (Messages, {"messages": [user([result(is_error=False)])]}, ALL, None),
        (Messages, {"messages": [user([result(is_error=True)])]}, set(), "`is_error`"),
        (Responses, {"input": "Hi", "reasoning": {"effort": "low"}, "store": False, "include": []}, ALL, None),
        (Responses, {"input": "Hi", "frequency_penalty": 1}, {"llama.cpp"}, "`frequency_penalty`"),
        (Responses, {"input": "Hi", "reasoning": {"mode": "pro"}}, set(), "`reasoning.mode`"),
    ],
)
def test_where_a_request_survives(protocol, fields, engines, named):
    resumable = resumable_on(request_of(protocol, **fields))
    assert (resumable.engines, set(resumable.why_not)) == (engines, ALL - engines)
    assert all(named in why for why in resumable.why_not.values())


@pytest.mark.parametrize(("protocol", "fields"), [(Messages, BUDGET), (Chat, {"thinking_budget_tokens": 9})])
def test_a_thinking_budget_survives_only_after_the_thinking(protocol, fields):
    request = request_of(protocol, **HI, **fields)
    assert why_not_resumed(request, "llama.cpp") is None
    assert "budget_tokens" in why_not_resumed(request, "llama.cpp", in_reasoning=True)


@pytest.mark.parametrize(
    ("endpoint", "fields", "on_ollama"),
    [
        ("chat", HI | {"keep_alive": "5m", "options": {"num_ctx": 4096, "seed": -1, "repeat_penalty": 1.1}}, None),
        ("chat", HI | {"think": "high"}, None),
        ("chat", HI | {"options": {"some_new_sampler": 1}}, "`some_new_sampler` would not survive a resume"),
        ("generate", {"prompt": "Hi"}, "`context` would not survive a resume"),
    ],
)
def test_on_ollamas_api(endpoint, fields, on_ollama):
    translated = translate(endpoint, json.dumps({"model": "chat"} | fields).encode())
    request = translated.protocol(encode(translated.body))
    request.native = translated.form
    resumable = resumable_on(request)
    assert resumable.why_not.get("ollama") == on_ollama
    assert {"llama.cpp", "vllm"} <= resumable.engines


HEADER = "x-anthropic-billing-header: cc_version=2; cch=a5145;"


@pytest.mark.parametrize(
    ("engine", "system", "turns"),
    [
        ("llama.cpp", HEADER.replace("a5145", "fffff") + "Be brief", [("user", "Go on"), ("tool", "AB")]),
        ("vllm", "Be brief", [("tool", "A\nB"), ("user", "Go on")]),
        ("ollama", HEADER + "Be brief", [("tool", "AB"), ("user", "Go on")]),
    ],
)
def test_messages_are_converted_as_their_engine_does(engine, system, turns):
    def texts(*texts):
        return [{"type": "text", "text": text} for text in texts]

    turn = user([result(content=texts("A", "B")), *texts("Go on")])
    request = request_of(Messages, system=texts(HEADER, "Be brief"), messages=[turn])
    rest = request.continuing(Prefix("It is", ""), 5, RESUMING[engine].conversion)
    sent = [(each["role"], each["content"]) for each in json.loads(encode(rest.body))["messages"]]
    assert sent == [("system", system), *turns, ("assistant", "It is")]


def test_thinking_that_the_engine_did_not_turn_off_stays_on():
    request, conversion = request_of(Messages, **HI, thinking={"type": "disabled"}), RESUMING["llama.cpp"].conversion
    assert "chat_template_kwargs" in request.continuing(Prefix("It is", ""), 5, conversion).body
    assert "chat_template_kwargs" not in request.continuing(Prefix("", "Hm"), 5, conversion).body


@pytest.mark.parametrize(
    ("shown", "exact"),
    [
        ({"modelfile": "FROM x"}, True),
        ({"modelfile": "FROM x\nPARSER qwen3-coder\n"}, True),
        ({"modelfile": "FROM x\nPARSER laguna\n"}, False),
        ({"modelfile": "FROM x\nPARSER of-next-year\n"}, False),
        ({"model_info": {"general.architecture": "gptoss"}}, False),
    ],
)
def test_only_known_parsers_of_ollama_are_trusted_with_a_join(shown, exact):
    assert joins_exactly(shown) is exact
