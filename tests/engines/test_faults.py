"""Each error that a real engine gave is blamed on the right party."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.core.fleet.breaker import Breaker
from gateway.domain import Kind
from gateway.engines.faults import classify
from gateway.protocols.sse import EventReader
from tests.harness import capture


def fault_of(name):
    script = capture(name)
    return classify(script.status, script.chunks[0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("llamacpp/chat_loading", Kind.LOADING),
        ("llamacpp/embeddings_on_chat_model", Kind.UNSUPPORTED),
        ("llamacpp/error_api_key", Kind.ERROR),
        ("llamacpp/error_context_overflow_stream", Kind.CONTEXT),
        ("llamacpp/error_image_on_text_model", Kind.UNSUPPORTED),
        ("llamacpp/error_no_messages", Kind.REFUSED),
        ("llamacpp/error_unknown_path", Kind.UNSUPPORTED),
        ("llamacpp/router_unknown_model", Kind.ERROR),
        ("ollama/error_queue_full", Kind.BUSY),
        ("ollama/error_reasoning_effort_unsupported", Kind.UNSUPPORTED),
        ("ollama/error_unknown_model", Kind.ERROR),
        ("ollama/error_unknown_path", Kind.UNSUPPORTED),
        ("ollama/runner_killed_non_stream", Kind.ERROR),
        ("vllm/embeddings_on_chat_model", Kind.UNSUPPORTED),
        ("vllm/error_bad_type", Kind.REFUSED),
        ("vllm/error_context_overflow_stream", Kind.CONTEXT),
        ("vllm/error_image_on_text_model", Kind.UNSUPPORTED),
        ("vllm/error_queue_full_stream", Kind.BUSY),
        ("vllm/error_unknown_model", Kind.ERROR),
        ("vllm/health_engine_dead", Kind.ERROR),
        ("vllm/max_tokens_over_context", Kind.REFUSED),
    ],
)
def test_recorded_error_replies(name, kind):
    assert fault_of(name).kind is kind


@pytest.mark.parametrize(
    ("name", "kind"),
    [("llamacpp/error_inside_stream_shared_kv", Kind.POOL), ("vllm/engine_core_killed_mid_stream", Kind.ERROR)],
)
def test_recorded_error_events(name, kind):
    (data,) = (data for _, data in EventReader().feed(capture(name).chunks[0]) if data.startswith(b'{"error"'))
    assert classify(None, data).kind is kind


@pytest.mark.parametrize(
    ("name", "tokens"), [("llamacpp/error_context_overflow_stream", 2378), ("vllm/error_context_overflow_stream", 2049)]
)
def test_an_overflow_gives_both_counts(name, tokens):
    assert fault_of(name).summary == f"maximum context length is 2048 tokens, the prompt has {tokens}"


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"message": "bad seed"}},
        {"error": "bad seed"},
        {"object": "error", "message": "bad seed", "code": 400},
        {"detail": "bad seed"},
        {"type": "error", "error": {"type": "invalid_request_error", "message": "bad seed"}},
        {"type": "response.failed", "response": {"error": {"message": "bad seed"}}},
    ],
)
def test_the_message_is_found_in_every_form(body):
    assert classify(400, json.dumps(body).encode()).text == "bad seed"


@pytest.mark.parametrize(
    ("status", "kind"),
    [(400, Kind.REFUSED), (422, Kind.REFUSED), (302, Kind.ERROR), (429, Kind.BUSY), (502, Kind.ERROR)],
)
def test_a_page_from_a_proxy_is_judged_by_its_status(status, kind):
    assert classify(status, b"<html>\xff</html>").kind is kind


VALUES = st.recursive(
    st.sampled_from([None, True, 400, -1, 0.5, "", "PRIVATE", "maximum context length is 9 PRIVATE 12 tokens"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["error", "message", "code", "type", "detail", "response", "n_ctx"]), inner)
    ),
    max_leaves=6,
)


@given(st.sampled_from([None, 400, 404, 500, 503]), VALUES.map(json.dumps).map(str.encode) | st.binary())
def test_any_body_is_a_fault_whose_summary_holds_none_of_its_words(status, body):
    fault = classify(status, body)
    assert 400 <= fault.status < 600
    assert "PRIVATE" not in f"{fault} {fault!r} {fault.summary}"


def test_rests_start_at_two_seconds_and_back_off_to_fifteen():
    breaker, now, rests = Breaker(), 0, []
    assert [breaker.failed("down") for _ in range(3)] == [False, False, True]
    for _ in range(5):
        breaker.rest(now)
        rests.append(breaker.until - now)
        now = breaker.until
        assert breaker.failed("its trial failed")
    assert rests == [2, 4, 8, 15, 15]


def test_only_failures_in_a_row_count():
    breaker = Breaker()
    for _ in range(5):
        assert not breaker.failed("once")
        assert not breaker.failed("twice")
        breaker.succeeded(0)
