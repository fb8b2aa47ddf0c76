"""/infill on llama.cpp. The model has no tokens for it, so three others stand in: what it writes is not code."""

import pytest

MARKS = [f"--override-kv=tokenizer.ggml.fim_{name}_token_id=int:{n}" for n, name in enumerate(("pre", "suf", "mid"), 3)]
ANN, BOB = ({"authorization": f"Bearer {letter * 32}"} for letter in "ab")
KEYS = {"ann": {"key": "a" * 32, "admin": True}, "bob": {"key": "b" * 32}}
AS_LLAMA_VIM = {
    "id_slot": 0,
    "input_prefix": "def add(first, second):\n    total = first + second\n" * 3,
    "input_suffix": "\n",
    "input_extra": [{"text": "import math\n", "time": [1, 2], "filename": "a.py"}],
    "prompt": "    return",
    "n_predict": 4,
    "ignore_eos": True,
    "n_indent": 0,
    "stream": False,
    "samplers": ["top_k", "top_p"],
    "cache_prompt": True,
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_n", "truncated"],
}


@pytest.fixture(scope="module")
def coder(model):
    with model.on_llama_cpp(*(part for mark in MARKS for part in mark.split("=", 1))) as engine:
        yield engine


async def test_an_editor_is_answered_counted_and_kept_from_anothers_cache(coder, front):
    gateway = await front({"url": coder.url}, keys=KEYS)
    first, again, guess = [await gateway.post("/infill", AS_LLAMA_VIM, key) for key in (ANN, ANN, BOB)]
    assert list(first.json) == AS_LLAMA_VIM["response_fields"] and first.json["timings/predicted_n"] == 4
    assert again.json["timings/prompt_n"] < first.json["timings/prompt_n"] / 2
    record = await gateway.record(guess)
    assert (record["prompt_tokens"], record["completion_tokens"]) == (first.json["timings/prompt_n"], 4)
    assert not record["cached_tokens"] and "timings/prompt_n" not in guess.json


async def test_a_stream_and_a_request_that_only_warms_the_cache(coder, front):
    gateway = await front({"url": coder.url})
    reply = await gateway.post("/infill", AS_LLAMA_VIM | {"stream": True, "response_fields": []})
    assert [event["stop"] for event in reply.events] == [False] * 4 + [True]
    warming = await gateway.post("/infill", AS_LLAMA_VIM | {"n_predict": 0, "response_fields": [""]})
    assert (warming.status, warming.json) == (200, {})
