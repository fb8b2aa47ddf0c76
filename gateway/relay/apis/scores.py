"""/v1/embeddings and /v1/rerank, which read and do not write."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from gateway.domain import Api
from gateway.engines.chunks import NULL, Fields
from gateway.relay.apis.adapter import Adapter
from gateway.relay.apis.fields import read

Inputs = Annotated[list[Any], Meta(min_length=1)]


class _Embeddings(Struct):
    model: str
    input: str | Inputs


class _Rerank(Struct):
    model: str
    query: str
    documents: Inputs


class Embeddings(Adapter):
    api = Api.EMBEDDINGS

    def _read(self, data: bytes) -> None:
        request = read(data, _Embeddings)
        self.model = request.model
        self.text.add_inputs(request.input)

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("data", NULL) != NULL)


class Rerank(Adapter):
    api = Api.RERANK

    def _read(self, data: bytes) -> None:
        request = read(data, _Rerank)
        self.model = request.model
        self.text.add_inputs([request.query, *request.documents])

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("results", NULL) != NULL)
