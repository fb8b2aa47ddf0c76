"""Ollama's Python package and LangChain's ChatOllama. It runs in their environment: `python ollama_cases.py CASE`.

OLLAMA_HOST is the gateway, whose route is `chat`. The model is tiny, so answers are judged by their form.
"""

import sys
from typing import Literal

import ollama
from langchain_core.messages import convert_to_messages
from langchain_ollama import ChatOllama, OllamaEmbeddings
from pydantic import BaseModel

ROUTE, CONTEXT, TOKENS = "chat", 2048, 8
SHORT = {"temperature": 0, "num_predict": TOKENS}
ROOMY = {"temperature": 0, "num_predict": 60}
STORY = "Tell a long story about a river."
ASKING = [{"role": "user", "content": STORY}]


class Colour(BaseModel):
    colour: Literal["red", "blue"]


def weather(city: str) -> str:
    """Tell the weather.

    Args:
        city: The city
    """
    return f"Sunny in {city}."


def after_examples(call):
    """Earlier tool turns, for the model to imitate. `call(city)` is a tool call in the client's form."""
    messages = []
    for city in ("Paris", "Oslo", "Lima", "Cairo", "Tokyo", "Madrid"):
        messages += [
            {"role": "user", "content": f"Weather in {city}?"},
            {"role": "assistant", "content": "", "tool_calls": [call(city)]},
            {"role": "tool", "content": weather(city), "tool_call_id": city},
        ]
    return [*messages, {"role": "user", "content": "Weather in Rome?"}]


def refusal(action):
    try:
        action()
    except ollama.ResponseError as error:
        return error
    raise AssertionError("it was not refused")


def chat():
    whole = ollama.chat(ROUTE, ASKING, options=SHORT)
    assert (whole.model, whole.done, whole.done_reason, whole.eval_count) == (ROUTE, True, "length", TOKENS), whole
    assert whole.message.role == "assistant" and whole.message.content and whole.prompt_eval_count, whole

    *parts, last = ollama.chat(ROUTE, ASKING, options=SHORT, stream=True)
    assert len(parts) > 1 and not any(part.done for part in parts), parts
    assert (last.model, last.done, last.done_reason, last.eval_count) == (ROUTE, True, "length", TOKENS), last
    assert "".join(part.message.content for part in [*parts, last]) == whole.message.content, (parts, whole)


def generate():
    whole = ollama.generate(ROUTE, STORY, options=SHORT)
    assert whole.response and (whole.done_reason, whole.eval_count) == ("length", TOKENS), whole

    parts = list(ollama.generate(ROUTE, STORY, options=SHORT, stream=True))
    assert parts[-1].done and "".join(part.response for part in parts) == whole.response, (parts, whole)


def schema():
    question = [{"role": "user", "content": "Name a colour, in JSON."}]
    reply = ollama.chat(ROUTE, question, format=Colour.model_json_schema(), options=ROOMY)
    Colour.model_validate_json(reply.message.content)


def tools():
    messages = after_examples(lambda city: {"function": {"name": "weather", "arguments": {"city": city}}})
    whole = ollama.chat(ROUTE, messages, tools=[weather], options=ROOMY)
    parts = list(ollama.chat(ROUTE, messages, tools=[weather], options=ROOMY, stream=True))
    for replies in ([whole], parts):
        calls = [call.function for reply in replies for call in reply.message.tool_calls or ()]
        assert [(call.name, call.arguments) for call in calls] == [("weather", {"city": "Rome"})], replies

    result = {"role": "tool", "tool_name": "weather", "content": weather("Rome")}
    after = ollama.chat(ROUTE, [*messages, whole.message, result], tools=[weather], options=ROOMY)
    assert after.done and after.prompt_eval_count > whole.prompt_eval_count, after


def embed():
    first, second = ollama.embed(ROUTE, ["a river", "a hill"]).embeddings
    assert len(first) == len(second) == 576 and first != second
    assert len(ollama.embeddings(ROUTE, "a river").embedding) == 576
    assert len(OllamaEmbeddings(model=ROUTE).embed_query("a river")) == 576


def pages():
    ollama.chat(ROUTE, ASKING, options=SHORT)
    assert [model.model for model in ollama.list().models] == [ROUTE]
    assert [(model.model, model.context_length) for model in ollama.ps().models] == [(ROUTE, CONTEXT)], ollama.ps()
    shown = ollama.show(ROUTE)
    assert {"completion", "tools"} <= set(shown.capabilities), shown
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == CONTEXT, shown


def errors():
    assert refusal(lambda: ollama.chat("absent", ASKING)).status_code == 404
    assert refusal(lambda: ollama.show("absent")).status_code == 404
    assert refusal(lambda: ollama.pull("absent")).status_code == 403
    too_long = [{"role": "user", "content": "word " * 2 * CONTEXT}]
    for ask in (lambda: ollama.chat(ROUTE, too_long), lambda: list(ollama.chat(ROUTE, too_long, stream=True))):
        error = refusal(ask)
        assert error.status_code == 400 and "context" in error.error, error


def langchain_chat():
    model = ChatOllama(model=ROUTE, validate_model_on_init=True, **SHORT)
    whole = model.invoke(STORY)
    assert whole.content and whole.usage_metadata["output_tokens"] == TOKENS, whole
    assert "".join(part.content for part in model.stream(STORY)) == whole.content


def langchain_schema():
    model = ChatOllama(model=ROUTE, **ROOMY).with_structured_output(Colour)
    assert isinstance(model.invoke("Name a colour, in JSON."), Colour)


def langchain_tools():
    messages = convert_to_messages(after_examples(lambda city: {"name": "weather", "args": {"city": city}, "id": city}))
    reply = ChatOllama(model=ROUTE, **ROOMY).bind_tools([weather]).invoke(messages)
    assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("weather", {"city": "Rome"})], reply


if __name__ == "__main__":
    globals()[sys.argv[1]]()
