"""An answer can be broken off and taken up again any number of times, with no fault and no socket."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocols import Chat, Messages
from gateway.protocols.request import Source
from gateway.relay.answer import Answer
from tests.harness import chunk, sse, user

PROMPT = 7  # tokens
TOKENS = [("reasoning_content", text) for text in ("Hm", ",", "\n", "so", "\n")]
TOKENS += [("content", text) for text in ("One", ".", "\n", "\n", "Two", " ", "3", ".")]


def answer_to(protocol=Chat, **fields):
    return Answer(protocol(json.dumps({"model": "chat", "messages": [user("Hi")]} | fields).encode()))


def joined(tokens, kind):
    return "".join(text for name, text in tokens if name == kind)


def feed(answer, *events):
    reader = answer.next_request().reader(Source())
    answer.begin(streamed=True)
    return b"".join(map(answer.add, reader.feed(sse(*events))))


def lane_events(answer, counts):
    """What a lane would stream that goes on from the prefix in the next request, up to its limit."""
    request = answer.next_request()
    last = json.loads(bytes(request.body["messages"]))[-1]
    said = (last.get("reasoning", ""), last["content"]) if last["role"] == "assistant" else ("", "")
    prefixes = [
        (joined(TOKENS[:n], "reasoning_content"), joined(TOKENS[:n], "content")) for n in range(len(TOKENS) + 1)
    ]
    start = prefixes.index(said)
    rest = TOKENS[start:][: request.max_tokens]

    def usage(written):
        return {"usage": {"prompt_tokens": PROMPT + start, "completion_tokens": written}}

    events = [chunk(**{kind: text}) | (usage(n) if counts else {}) for n, (kind, text) in enumerate(rest, 1)]
    finish = chunk("stop" if start + len(rest) == len(TOKENS) else "length")
    return events, [finish, chunk() | {"choices": []} | usage(len(rest)), "[DONE]"]


@pytest.mark.parametrize("stream", [True, False])
@given(pauses=st.lists(st.integers(0, 4), max_size=8), limit=st.sampled_from([None, 10, 12]), counts=st.booleans())
def test_text_limit_and_usage_are_those_of_one_attempt(stream, pauses, limit, counts):
    answer, sent = answer_to(stream=stream, max_tokens=limit, stream_options={"include_usage": True}), b""
    for tokens in pauses:
        events = lane_events(answer, counts)[0]
        sent += feed(answer, *events[: min(tokens, len(events) - 1)], chunk())
        assert answer.why_not_continued() is None
        answer.break_off()
    events, ending = lane_events(answer, counts)
    sent += feed(answer, *events, *ending) + answer.end()

    replies = [json.loads(line.removeprefix(b"data: ")) for line in sent.splitlines() if b"{" in line]
    written = [choice["delta" if stream else "message"] for reply in replies for choice in reply["choices"]]
    expected = TOKENS[:limit]
    for kind in ("reasoning_content", "content"):
        assert "".join(each.get(kind) or "" for each in written) == joined(expected, kind)
    assert (replies[-1]["usage"]["prompt_tokens"], replies[-1]["usage"]["completion_tokens"]) == (PROMPT, len(expected))


def test_what_rules_out_continuing_is_known_while_the_attempt_runs():
    assert answer_to(n=2).why_not_continued() == "it has several choices"
    assert "stop_sequences" in answer_to(Messages, stop_sequences=["END"]).why_not_continued()
    answer = answer_to(stream=True)
    feed(answer, chunk(content="Hi"))
    assert answer.why_not_continued() is None
    feed(answer, chunk(tool_calls=[{"index": 0}]))
    assert answer.why_not_continued() == "it is a tool call"
    unseen = answer_to()
    unseen.begin(streamed=False)
    assert unseen.why_not_continued() == "its lane does not stream it"


def test_an_unstreamed_answer_can_start_afresh_after_a_join():
    answer = answer_to(max_tokens=9)
    feed(answer, chunk(content="Lost"))
    answer.break_off()
    assert (answer.committed, answer.tokens_left) == (False, 8)
    answer.start_afresh()
    assert (answer.next_request(), answer.tokens_left) == (answer.request, 9)
    feed(answer, chunk("stop", content="Kept"))
    assert json.loads(answer.end())["choices"][0]["message"]["content"] == "Kept"
