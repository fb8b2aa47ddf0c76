"""Embeddings and reranking: a prompt is read, and nothing is generated."""

import hashlib

from gateway.simulator.ask import Refusal
from gateway.simulator.settings import Json


def texts_of(body: Json, key: str) -> list[str]:
    if not body.get(key):
        raise Refusal(400, f"'{key}' is required")
    return [str(text) for text in (body[key] if isinstance(body[key], list) else [body[key]])]


def embeddings(texts: list[str]) -> Json:
    """Eight dimensions that depend on the text alone."""
    vectors = ([byte / 256 for byte in hashlib.sha256(text.encode()).digest()[:8]] for text in texts)
    return {"data": [{"object": "embedding", "index": n, "embedding": vector} for n, vector in enumerate(vectors)]}


def ranking(query: str, documents: list[str]) -> Json:
    """Documents score by the share of the query's words that they hold."""
    wanted = set(query.split())
    scores = [len(wanted & set(document.split())) / max(len(wanted), 1) for document in documents]
    best_first = sorted(enumerate(scores), key=lambda scored: -scored[1])
    return {"results": [{"index": index, "relevance_score": score} for index, score in best_first]}
