"""/v1/embeddings and /v1/rerank, which read and do not write."""

from typing import Any

from msgspec import Struct

from gateway.domain import Api, invalid
from gateway.engines.faults import Fault
from gateway.protocols.adapter import Adapter
from gateway.protocols.chunks import NULL, Fields
from gateway.protocols.fields import Inputs, read

LARGE_REPLY = 2**20  # bytes


class _Embeddings(Struct):
    model: str
    input: Inputs | None = None
    content: Inputs | None = None  # llama.cpp's other name for it
    messages: list[Any] | None = None  # vLLM's


class _Rerank(Struct):
    model: str
    query: Inputs
    documents: Inputs | None = None
    texts: Inputs | None = None  # with this, llama.cpp answers with a bare array


class Embeddings(Adapter):
    api = Api.EMBEDDINGS

    def _read(self, data: bytes) -> None:
        request = read(data, _Embeddings)
        self.model = request.model
        inputs = request.content if request.input is None else request.input
        if inputs is not None and inputs != []:
            self.text.add_inputs(inputs)
        elif request.messages:
            self.text.add(request.messages)
        else:
            raise invalid("Give at least one text in `input`.", "input")

    def whole(self, data: bytes) -> bytes:
        """Reading a hundred megabytes of vectors would freeze every stream, so only what surrounds them is read."""
        start, end = data.find(b"[") + 1, data.rfind(b"]")
        if len(data) > LARGE_REPLY and data[:start].rstrip(b"[: \n").endswith(b'"data"'):
            try:
                before, _, after = super().whole(data[:start] + data[end:]).partition(b"[")
            except Fault:
                return super().whole(data)
            if b'"usage"' in before + after and b'"model"' in data[:start] + data[end:]:  # not between two arrays
                return b"".join((before, b"[", memoryview(data)[start:end], after))
        return super().whole(data)

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("data", NULL) != NULL)


class Rerank(Adapter):
    api = Api.RERANK

    def _read(self, data: bytes) -> None:
        request = read(data, _Rerank)
        self.model = request.model
        if not (documents := request.documents or request.texts):
            raise invalid("Give at least one text in `documents`.", "documents")
        self.text.add_inputs([request.query, documents])

    def whole(self, data: bytes) -> bytes:
        is_array = "texts" in self.body and data.startswith(b"[") and data.rstrip().endswith(b"]")
        return data if is_array else super().whole(data)

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("results", NULL) != NULL)
