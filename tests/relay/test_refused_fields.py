"""A field that one lane is not set up for goes to another. A bad request does not, and neither blames a lane."""

import json

import pytest

from gateway.domain import Kind
from gateway.engines.faults import classify
from gateway.simulator import Script
from tests.harness import CHAT

SPECULATES = "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."


def error(message):
    return json.dumps({"error": {"message": message}}).encode()


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, SPECULATES),
        (400, "Structured outputs are not yet supported for diffusion language models."),
        (400, "Requested sample logprobs of 10, which is greater than max allowed: 5"),
        (400, "thinking_token_budget is set but reasoning_config is not configured. Please set --reasoning-config"),
        (400, "Chat template is passed with request, but --trust-request-chat-template is not set."),
        (400, "You must set `--enable-prompt-embeds` to input `prompt_embeds`."),
        (400, "suffix is not currently supported"),
        (400, "Got priority 10 but Priority scheduling is not enabled."),
        (400, "vLLM V1 does not yet support best_of."),
        (400, "[{'type': 'extra_forbidden', 'loc': ('body', 'prompt_logprobs')}]"),
        (400, "Model 'm' does not support matryoshka representation, changing output dimensions will lead to..."),
        (400, "DFLASH speculative decoding does not support return_logprob yet."),
        (400, "top_k must be -1 (disable) or at least 1, got 0."),
        (500, "Grammar-based generation (json_schema, regex, ebnf, structural_tag) is not supported when the server"),
        (500, "Unsupported param: suffix"),
        (500, "Only no echo is supported"),
        (400, "logprobs is not supported with tools + stream"),
        (400, "file:// URLs are not allowed unless --media-path is specified"),
        (400, "image URLs are not currently supported, please use base64 encoded data instead"),
        (400, 'invalid reasoning value: "minimal" (must be "high", "medium", "low", or "none")'),
        (500, "this model only supports one image while more than one image requested"),
    ],
)
def test_a_refusal_that_depends_on_the_lane(status, message):
    assert classify(status, error(message)).kind is Kind.UNSUPPORTED
    assert classify(400, error(f"Invalid tool_choice: {message}")).kind is Kind.REFUSED


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "min_p must be in [0, 1], got 7.0.", Kind.REFUSED),
        (400, "top_k must be -1 (disable) or at least 1, got -5.", Kind.REFUSED),
        (400, 'invalid reasoning value: "lots" (must be "high", "medium", "low", or "none")', Kind.REFUSED),
        (500, "Cannot use both json_schema and grammar", Kind.REFUSED),
        (500, "Failed to load image or audio file", Kind.REFUSED),
        (500, "Out of memory. Lower --gpu-memory-utilization", Kind.ERROR),
    ],
)
def test_others_are_the_requests_fault_or_the_lanes(status, message, kind):
    assert classify(status, error(message)).kind is kind


@pytest.mark.virtual_clock
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("dialect", "status", "message", "answered"),
    [("vllm", 400, SPECULATES, 200), ("llama.cpp", 500, "Invalid base64 value", 400)],
)
async def test_the_lane_stays_in_service(engines, front, dialect, status, message, answered, stream):
    first, other = await engines(dialect=dialect), await engines()
    gateway = await front(first, fallback=[other])
    first.scripts[CHAT] = Script([error(message)], status=status, content_type="application/json")
    for _ in range(4):
        reply = await gateway.chat("chat", min_p=0.05, stream=stream)
        assert reply.status == answered
        assert reply.lane == "b" if answered == 200 else reply.error["message"] == message
    del first.scripts[CHAT]
    assert (await gateway.chat("chat")).lane == "a"
