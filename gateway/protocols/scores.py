"""/v1/embeddings and /v1/rerank, which read and do not write."""

from contextlib import suppress
from typing import Any

from msgspec import Raw, Struct

from gateway.domain import Api, invalid
from gateway.protocols.chunks import NULL, Fields
from gateway.protocols.errors import BadReply, ErrorReply
from gateway.protocols.fields import Inputs, encode, read
from gateway.protocols.request import Request, Source, WholeReply, usage_in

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


class Embeddings(Request):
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

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        if len(data) > LARGE_REPLY:
            with suppress(BadReply, ErrorReply):  # the cut may be to blame, so all of it is read after all
                if fields := self._read_round_vectors(data):
                    return WholeReply(encode(fields | {"model": self.model}), usage_in(fields))
        return super().read_whole(data, source)

    def _read_round_vectors(self, data: bytes) -> Fields | None:
        """Reading a hundred megabytes of vectors would freeze every stream, so only what surrounds them is read."""
        first, last = data.find(b"["), data.rfind(b"]")
        if not data[:first].rstrip(b": \n").endswith(b'"data"'):
            return None
        fields = self._whole_fields(data[: first + 1] + data[last:])
        if fields["data"] != Raw(b"[]") or not {"usage", "model"} <= fields.keys():
            return None  # they may lie between two arrays
        return fields | {"data": Raw(memoryview(data)[first : last + 1])}

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("data", NULL) != NULL)


class Rerank(Request):
    api = Api.RERANK

    def _read(self, data: bytes) -> None:
        request = read(data, _Rerank)
        self.model = request.model
        if not (documents := request.documents or request.texts):
            raise invalid("Give at least one text in `documents`.", "documents")
        self.text.add_inputs([request.query, documents])

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        is_array = "texts" in self.body and data.startswith(b"[") and data.rstrip().endswith(b"]")
        return WholeReply(data) if is_array else super().read_whole(data, source)

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("results", NULL) != NULL)
