"""The width and scale of embeddings, and what they and reranking are counted as."""

import base64
import struct

import pytest

from tests.http.test_ollama_parity import page

pytestmark = pytest.mark.virtual_clock

VECTOR = [3.0, 4.0, 12.0, 0.0]
PACKED = base64.b64encode(struct.pack("<4f", *VECTOR)).decode()
ASKED = {"model": "chat", "input": ["a", "b"]}


def embeds(vector):
    data = [{"index": index, "embedding": vector} for index in range(2)]
    reply = {"model": "m", "data": data, "usage": {"total_tokens": 2}}
    return {"/v1/embeddings": page(reply), "/api/embed": page({"embeddings": [vector] * 2})}


@pytest.mark.parametrize("dialect", ["llama.cpp", "ollama"])
@pytest.mark.parametrize(("dimensions", "expected"), [(2, [0.6, 0.8]), (4, VECTOR), (0, VECTOR)])
async def test_dimensions_hold_on_a_lane_that_ignores_them(engines, front, dialect, dimensions, expected):
    gateway = await front(await engines(dialect=dialect, scripts=embeds(VECTOR)))
    own, ollamas = [await gateway.post(path, ASKED | {"dimensions": dimensions}) for path in embeds(VECTOR)]
    assert [each["embedding"] for each in own.json["data"]] == ollamas.json["embeddings"] == [expected] * 2


async def test_shortened_vectors_stay_in_base64(engines, front):
    gateway = await front(await engines(scripts=embeds(PACKED)))
    reply = await gateway.post("/v1/embeddings", ASKED | {"dimensions": 2, "encoding_format": "base64"})
    vectors = [struct.unpack("<2f", base64.b64decode(each["embedding"])) for each in reply.json["data"]]
    assert vectors == [pytest.approx((0.6, 0.8))] * 2


@pytest.mark.parametrize("dimensions", [5, -1, 1.5, "2"])
async def test_dimensions_that_cannot_be_had_are_refused(engines, front, dimensions):
    gateway = await front(await engines(scripts=embeds(VECTOR)))
    reply = await gateway.post("/v1/embeddings", ASKED | {"dimensions": dimensions})
    assert (reply.status, "dimensions" in reply.error["message"]) == (400, True)


async def test_ollamas_unnormalised_vectors_are_never_mixed_with_another_engines(engines, front):
    ollama = await engines(dialect="ollama", scripts={"/api/embeddings": page({"embedding": VECTOR})})
    gateway = await front(other := await engines(), ollama, max_wait=1)
    asked = {"model": "chat", "prompt": "a"}
    assert (await gateway.post("/api/embeddings", asked)).json == {"embedding": VECTOR}
    await ollama.kill()
    assert ((await gateway.post("/api/embeddings", asked)).status >= 500, other.requests) == (True, [])


async def rerank(engines, front, counts):
    reply = {"results": [{"index": 0, "relevance_score": 1}]} | counts
    gateway = await front(await engines(dialect="vllm", scripts={"/v1/rerank": page(reply)}))
    asked = {"model": "chat", "query": "cat " * 100, "documents": ["dog"] * 50}
    [attempt] = (await gateway.record(await gateway.post("/v1/rerank", asked)))["attempts"]
    return attempt


async def test_a_rerank_is_counted_by_its_total(engines, front):
    assert (await rerank(engines, front, {"usage": {"total_tokens": 5123}}))["prompt_tokens"] == 5123


async def test_a_rerank_with_no_count_is_estimated_with_its_query_once_for_each_document(engines, front):
    assert 5000 < (await rerank(engines, front, {}))["estimated_prompt_tokens"] < 6000
