"""The official SDKs, aimed at a gateway or an engine. They do not retry, which would hide a failure."""

import anthropic
import openai

from tests.harness import user

# Both engines answer this at length, so the token limit is what ends the reply.
STORY = "Tell me a long story about a dragon."


def openai_at(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=90)


def anthropic_at(server):
    return anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=90)


def greedy(server, model, prompt=STORY, *, max_tokens=6, **fields):
    """A chat reply or its stream, and the lane that began it."""
    raw = openai_at(server).chat.completions.with_raw_response.create(
        model=model, messages=[user(prompt)], temperature=0, max_tokens=max_tokens, **fields
    )
    return raw.parse(), raw.headers.get("x-pacelane-lane")


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def finish_reasons(chunks):
    return [choice.finish_reason for chunk in chunks for choice in chunk.choices if choice.finish_reason]
