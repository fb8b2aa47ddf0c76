"""/v1/embeddings and /v1/rerank, which read and do not write."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from gateway.domain import Api, Usage, invalid
from gateway.protocols import vectors
from gateway.protocols.chunks import NULL, Fields
from gateway.protocols.errors import BadReply, ErrorReply
from gateway.protocols.fields import Inputs, encode, field, read
from gateway.protocols.request import Request, Source, WholeReply, usage_in
from gateway.protocols.text import Text

LARGE_REPLY = 2**20  # bytes
BYTES_PER_TOKEN = 4


class _Embeddings(Struct):
    model: str
    input: Inputs | None = None
    content: Inputs | None = None  # llama.cpp's other name for it
    messages: list[Any] | None = None  # vLLM's
    dimensions: Annotated[float, Meta(multiple_of=1, ge=0)] | None = None


class _Rerank(Struct):
    model: str
    query: Inputs
    documents: Inputs | None = None
    texts: Inputs | None = None  # with this, llama.cpp answers with a bare array


class _Total(Struct):
    total_tokens: int | None = None


def _usage(fields: Fields) -> Usage:
    """Nothing is written, so a total is all prompt. vLLM gives only that for a rerank."""
    usage = usage_in(fields)
    if usage.prompt is None and "usage" in fields:
        with suppress(ValueError):
            return usage._replace(prompt=msgspec.json.decode(fields["usage"], type=_Total).total_tokens or None)
    return usage


class Embeddings(Request):
    api = Api.EMBEDDINGS

    def _read(self, data: bytes) -> None:
        request = read(data, _Embeddings)
        self.model, self._dimensions = request.model, int(request.dimensions or 0)
        inputs = request.content if request.input is None else request.input
        if inputs is not None and inputs != []:
            self.text.add_inputs(inputs)
        elif request.messages:
            self.text.add(request.messages)
        else:
            raise invalid("Give at least one text in `input`.", "input")

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        fields = self._read_reply(data)
        if self._dimensions:
            fields["data"] = self._with_dimensions(fields["data"])
        return WholeReply(encode(fields | {"model": self.model}), _usage(fields))

    def _with_dimensions(self, data: Raw) -> Raw:
        width = vectors.width_of(data)
        if width > self._dimensions:
            return vectors.shortened(data, self._dimensions)
        if width < self._dimensions and not field(self.body, "embed_dtype"):  # with that, vLLM packs smaller numbers
            problem = f"`dimensions` is {self._dimensions}, and the model's embeddings have only {width}."
            raise ErrorReply(encode({"error": {"message": problem, "type": "invalid_request_error"}}))
        return data

    def _read_reply(self, data: bytes) -> Fields:
        if len(data) > LARGE_REPLY:
            with suppress(BadReply, ErrorReply):  # the cut may be to blame, so all of it is read after all
                if fields := self._read_round_vectors(data):
                    return fields
        return self._whole_fields(data)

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
        if isinstance(documents, list) and len(documents) > 1:
            self._count_query_for_each(request.query, documents)

    def _count_query_for_each(self, query: Inputs, documents: list[Any]) -> None:
        """A cross-encoder reads the query once for each document. It is counted, since copies could fill the memory."""
        alone = Text()
        alone.add(query)
        size = sum(len(piece.encode(errors="replace")) for piece in alone.pieces)
        del self.text.pieces[: len(alone.pieces)]
        self.text.tokens += [size // BYTES_PER_TOKEN + 1] * len(documents)

    def read_whole(self, data: bytes, source: Source) -> WholeReply:
        is_array = "texts" in self.body and data.startswith(b"[") and data.rstrip().endswith(b"]")
        if is_array:
            return WholeReply(data)
        fields = self._whole_fields(data)
        return WholeReply(encode(fields | {"model": self.model}), _usage(fields))

    def _is_whole(self, fields: Fields) -> bool:
        return bool(fields.get("results", NULL) != NULL)
