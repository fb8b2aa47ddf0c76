"""An inference request, from its arrival to its last byte or its fault."""

import asyncio
from collections.abc import Iterator
from itertools import groupby

from aiohttp import web

from gateway.simulator.answer import Answer, compose
from gateway.simulator.ask import Api, Ask, Refusal, read_ask
from gateway.simulator.batch import Job, PoolExhausted
from gateway.simulator.dialects import Dialect
from gateway.simulator.faults import Fault
from gateway.simulator.shapes import SHAPES, Shape, scores
from gateway.simulator.state import Received
from gateway.simulator.text import Token, Turn, count_tokens

_APIS: dict[str, Api] = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
PATHS = frozenset({*_APIS, "/v1/embeddings", "/v1/rerank"})
_OLLAMA_APIS: dict[str, Api] = {"/api/chat": "ollama chat", "/api/generate": "ollama generate"}

_IMAGE_TOKENS = 256
_POOL_EXHAUSTED = "Context size has been exceeded."


class Inference:
    """Serves one request. Raising ConnectionResetError has the engine close the socket."""

    def __init__(self, dialect: Dialect, request: web.Request, received: Received, *, reused: bool) -> None:
        self._dialect, self._state = dialect, dialect.state
        self._request, self._received, self._reused = request, received, reused
        self._response = web.StreamResponse(headers={"Server": dialect.server})
        self._fault: Fault | None = None
        self._pause: Fault | None = None

    async def serve(self, serial: int) -> web.StreamResponse:
        path, body = self._received.path, self._received.body
        model = self._dialect.resolve(body)
        if (api := _APIS.get(path) or _OLLAMA_APIS.get(path)) is None:
            return await self._score(model, "rerank" if path == "/v1/rerank" else "embeddings")
        ask = read_ask(api, body)
        self._dialect.vet(ask)
        await self._state.load(model, ask.options.get("num_ctx"))
        if preview := self._dialect.preview(ask):
            return web.json_response(preview)
        shape = SHAPES[ask.api](self._dialect, self._plan(ask, serial))
        self._response.headers["Content-Type"] = shape.content_type
        with self._state.batch_of(model).hold(shape.answer.job, shape.answer.text("content")):
            return await (self._stream(shape) if ask.stream else self._whole(shape))

    def _plan(self, ask: Ask, serial: int) -> Answer:
        dialect = self._dialect
        prompt = dialect.prompt(ask)
        prompt_tokens = dialect.fit(ask, count_tokens(prompt) + ask.images * _IMAGE_TOKENS)
        said = ask.turns[-1] if dialect.continues(ask) else Turn("assistant", "")
        stops = dialect.stops_at_context or (ask.is_ollamas and ask.body.get("shift") is False)
        room = (ask.options.get("num_ctx") or self._state.context) - prompt_tokens if stops else None
        tokens, finish = compose(self._state, ask, said, dialect.limit(ask), room)
        if fault := self._draw_fault(prompt):
            tokens = tokens[: fault.after]
        job = Job(prompt, prompt_tokens, len(tokens), dialect.choices(ask), token_times=self._received.token_times)
        job.salt, job.uses_cache = dialect.cache_salt(ask), dialect.uses_cache(ask)
        name = dialect.reply_name(ask.body)
        return Answer(ask, dialect.reply_id(serial), name, tokens, None if fault else finish, job, dialect.echo(ask))

    def _draw_fault(self, prompt: str) -> Fault | None:
        fault = self._state.fault
        if fault is None or (fault.kind == "stale" and not self._reused) or not fault.strikes(prompt):
            return None
        if fault.kind == "pause":
            self._pause = fault
            return None
        self._received.outcome = "failed"
        if fault.kind == "stale":
            raise ConnectionResetError
        self._fault = fault
        return fault

    async def _score(self, model: str, ability: str) -> web.Response:
        body = self._received.body
        if ability not in self._state.abilities:
            raise self._dialect.lacks(ability)
        texts = scores.texts_of(body, "input" if ability == "embeddings" else "documents")
        await self._state.load(model)
        prompt = "\n".join(texts)
        self._draw_fault(prompt)
        job = Job(prompt, count_tokens(prompt), length=0)
        with self._state.batch_of(model).hold(job, ""):
            await self._finish_unseen(job)
        reply = scores.embeddings(texts) if ability == "embeddings" else scores.ranking(str(body.get("query")), texts)
        if self._received.path == "/api/embed":
            vectors = [each["embedding"] for each in reply["data"]]
            return web.json_response({"embeddings": vectors, "prompt_eval_count": job.prompt_tokens})
        usage = {"prompt_tokens": job.prompt_tokens, "total_tokens": job.prompt_tokens}
        return web.json_response({"object": "list", "model": self._dialect.reply_name(body), "usage": usage} | reply)

    async def _whole(self, shape: Shape) -> web.Response:
        await self._finish_unseen(shape.answer.job)
        return web.json_response(shape.whole())

    async def _finish_unseen(self, job: Job) -> None:
        """Run a job whose client has been sent nothing, so that a failure can still be a status."""
        try:
            await job.reach(job.length)
        except PoolExhausted:
            raise Refusal(500, _POOL_EXHAUSTED) from None
        if self._pause:
            await self._pause.released.wait()
        if self._fault and self._fault.kind in ("error", "status"):
            raise Refusal(self._fault.status, self._fault.message)
        await self._cut_or_hang()

    async def _stream(self, shape: Shape) -> web.StreamResponse:
        job, fault = shape.answer.job, self._fault
        if fault and (fault.kind == "status" or not (fault.opened or fault.after)):
            await self._finish_unseen(job)
        if self._dialect.headers_at_once:
            await self._write(b"")
        try:
            await job.reach(0)
            await self._write(shape.opening())
            for piece, count in self._pieces(shape.answer.tokens):
                await job.reach(count)
                if self._pause and count > self._pause.after:
                    await self._pause.released.wait()
                await self._write(shape.piece(piece, count))
        except PoolExhausted:
            self._received.outcome = "failed"
            await self._write(shape.crash(_POOL_EXHAUSTED))
            return self._response
        await self._cut_or_hang()
        if fault is None:
            await self._write(shape.closing())
        elif fault.kind == "error":
            await self._write(shape.crash(fault.message))
        return self._response

    def _pieces(self, tokens: list[Token]) -> Iterator[tuple[Token, int]]:
        """The text of each event, and the count of tokens up to its end."""
        count = 0
        for kind, run in groupby(tokens, key=lambda token: token.kind):
            texts = [token.text for token in run]
            size = len(texts) if kind == "tool" and self._dialect.whole_tool_calls else self._state.tokens_per_event
            for start in range(0, len(texts), size):
                group = texts[start : start + size]
                count += len(group)
                yield Token(kind, "".join(group)), count

    async def _cut_or_hang(self) -> None:
        if self._fault and self._fault.kind == "cut":
            raise ConnectionResetError
        if self._fault and self._fault.kind == "hang":
            await asyncio.Future()

    async def _write(self, data: bytes) -> None:
        await self._response.prepare(self._request)
        if data:
            await self._response.write(data)
