"""The HTTP server of a simulated engine."""

import asyncio
import json
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from typing import Self
from weakref import WeakSet

from aiohttp import web

from gateway.simulator.ask import Refusal, read_ask
from gateway.simulator.dialects import DIALECTS
from gateway.simulator.faults import Script
from gateway.simulator.inference import PATHS, Inference
from gateway.simulator.state import Received, State
from gateway.simulator.text import count_tokens

_HISTORY = 10_000  # requests remembered, so that a long demonstration stays in bounded memory
_MAX_BODY_BYTES = 256 * 2**20
_COUNT_TOKENS = "/v1/messages/count_tokens"


@dataclass(kw_only=True, eq=False)
class Engine(State):
    """An inference server on loopback. `Settings` lists its arguments, and `State` what it has seen."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._dialect = DIALECTS[self.dialect](self)
        self._pages = self._dialect.pages()
        self._runner: web.AppRunner | None = None
        self._used: WeakSet[asyncio.Transport] = WeakSet()
        self._serials = count(1)

    @property
    def url(self) -> str:
        return f"{'https' if self.tls else 'http'}://{self.address}:{self.port}"

    @property
    def connections(self) -> int:
        """Open sockets, busy or idle."""
        return len(self._transports())

    async def start(self) -> Self:
        """Listen, on the same port as before if this is a restart."""
        if self._runner:
            return self
        self.loaded = set(self.names if self.preloaded else ())
        app = web.Application(client_max_size=_MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, keepalive_timeout=self.keep_alive, shutdown_timeout=1
        )
        await runner.setup()
        await web.TCPSite(runner, self.address, self.port, ssl_context=self.tls, backlog=2048).start()
        self._runner, self.port = runner, runner.addresses[0][1]
        return self

    async def kill(self) -> None:
        """Die as a process does: every socket drops, and the port closes."""
        if (runner := self._runner) is None:
            return
        for site in runner.sites:
            await site.stop()
        for transport in self._transports():
            transport.abort()
        self._runner = None
        await runner.cleanup()
        await self.batch.stop()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exception: object) -> None:
        await self.kill()

    def _transports(self) -> list[asyncio.Transport]:
        handlers = self._runner.server.connections if self._runner and self._runner.server else []
        return [handler.transport for handler in handlers if handler.transport]

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        headers = {name.lower(): value for name, value in request.headers.items()}
        received = Received(request.path, dict(request.query), headers, {}, time.monotonic())
        history = self.requests if request.path in PATHS else self.probes
        history.append(received)
        del history[:-_HISTORY]
        try:
            response = await self._route(request, received)
        except Refusal as refusal:
            response = web.json_response(self._dialect.error(refusal), status=refusal.status)
        except ConnectionResetError:
            # Raised by a fault, or by a write to a client that has left. Closing sends what was written first.
            received.outcome = "failed" if received.outcome == "failed" else "cancelled"
            if request.transport:
                request.transport.close()
            return web.Response()
        except asyncio.CancelledError:
            received.outcome = "cancelled"
            raise
        if received.outcome == "running":
            received.outcome = "finished" if response.status < 400 else "refused"
        if not response.prepared:
            response.headers["Server"] = self._dialect.server
        return response

    async def _route(self, request: web.Request, received: Received) -> web.StreamResponse:
        path, dialect = request.path, self._dialect
        reused = request.transport in self._used
        if request.transport:
            self._used.add(request.transport)
        script = self.scripts.get(path)
        with suppress(Refusal) if script else nullcontext():
            await self._read_body(request, received)
        if script:
            return await self._play(script, request, received)
        if self.loading:
            dialect.while_loading()
        self._check_key(received)
        if dialect.is_own_inference(received):
            self.probes.remove(received)
            self.requests.append(received)
            return await Inference(dialect, request, received, reused=reused).serve(next(self._serials))
        if path in dialect.missing_paths or path not in {*PATHS, *self._pages, _COUNT_TOKENS}:
            return _respond(dialect.not_found(), 404)
        if path in PATHS:
            return await Inference(dialect, request, received, reused=reused).serve(next(self._serials))
        if path == _COUNT_TOKENS:
            return _respond({"input_tokens": count_tokens(dialect.prompt(read_ask("messages", received.body)))})
        return _respond(await self._pages[path](received))

    async def _read_body(self, request: web.Request, received: Received) -> None:
        if request.content_type == "multipart/form-data":
            received.form = await request.read()
            return
        try:
            body = json.loads(await request.read() or b"{}")
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise Refusal(self._dialect.bad_json_status, "the body is not a JSON object")
        received.body = body

    def _check_key(self, received: Received) -> None:
        offered = received.headers.get("x-api-key") or received.headers.get("authorization", "").removeprefix("Bearer ")
        if self.api_key and offered != self.api_key and self._dialect.needs_key(received.path):
            raise Refusal(401, "Invalid API Key")

    async def _play(self, script: Script, request: web.Request, received: Received) -> web.StreamResponse:
        headers = {"Content-Type": script.content_type, "Server": self._dialect.server} | script.headers
        response = web.StreamResponse(status=script.status, headers=headers)
        await response.prepare(request)
        for chunk in script.chunks:
            await (response.write(chunk) if isinstance(chunk, bytes) else asyncio.sleep(chunk))
        if script.cut:
            received.outcome = "failed"
            raise ConnectionResetError
        return response


def _respond(page: object, status: int = 200) -> web.Response:
    return web.Response(text=page, status=status) if isinstance(page, str) else web.json_response(page, status=status)
