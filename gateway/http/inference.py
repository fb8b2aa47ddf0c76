"""The handler of every inference API. It is one of litestar's raw ASGI handlers, since its `Stream` costs too much."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from litestar import asgi
from litestar.exceptions import MethodNotAllowedException
from litestar.handlers import ASGIRouteHandler

from gateway.config.models import Key
from gateway.domain import Api, Priority, Refusal, shutting_down
from gateway.http.asgi import Receive, Send
from gateway.http.client import Client, id_headers
from gateway.http.connection import connection_of
from gateway.http.form import FormParser
from gateway.http.gateway import Gateway
from gateway.http.ollama_client import OllamaClient
from gateway.http.overload import Claim
from gateway.protocols import PROTOCOLS
from gateway.protocols.fields import encode
from gateway.protocols.ollama.requests import TRANSLATORS
from gateway.protocols.request import Request
from gateway.protocols.speech.requests import Transcription
from gateway.protocols.speech.sound import Sound
from gateway.relay.call import PRIORITIES, Call, Sink
from gateway.relay.serve import new_request_id


def routes(gateway: Gateway) -> list[ASGIRouteHandler]:
    own = [_route(gateway, name.path, api) for name, api in PROTOCOLS.items()]
    ollama = {name: PROTOCOLS[Api.EMBEDDINGS if name.startswith("embed") else Api.CHAT] for name in TRANSLATORS}
    return own + [_route(gateway, f"/api/{name}", api, name) for name, api in ollama.items()]


def _route(gateway: Gateway, path: str, api: type[Request], ollama: str = "") -> ASGIRouteHandler:
    """`ollama` names an endpoint of Ollama's own API, whose requests are translated for `api`."""

    @asgi(path, copy_scope=False)
    async def handler(scope: Any, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            raise MethodNotAllowedException
        caller = HttpCaller(gateway, api, ollama, scope, receive, send)
        await gateway.requests.serve(caller.request_id, api.api, caller.headers, caller)

    return handler


class HttpCaller:
    """The relay's `Caller` for one HTTP request. Its task is cancelled when the client leaves."""

    def __init__(
        self, gateway: Gateway, api: type[Request], ollama: str, scope: Any, receive: Receive, send: Send
    ) -> None:
        self.request_id = new_request_id()
        self.headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        self._gateway, self._api, self._receive = gateway, api, receive
        self._claim = Claim(self.request_id)
        self._connection = connection_of(scope)
        ids = id_headers(self.request_id, api.api.path)
        self._client = (OllamaClient if ollama else Client)(send, scope, ids, gateway.config.limits.max_buffer_bytes)
        self._parse: Callable[[bytes], Request] = api
        if isinstance(self._client, OllamaClient):
            self._parse = partial(self._client.read, ollama, gateway.driver.fleet.names)
        task = asyncio.current_task()
        assert task
        self._connection.on_lost = task.cancel

    def authenticate(self) -> tuple[str, Key | None]:
        """Checks the key. No guard does, so that a refusal gets a record and its API's shape."""
        return self._gateway.access.authenticate(self.headers)

    async def read(self, call: Call) -> Request:
        gateway, claim = self._gateway, self._claim
        if gateway.stopping or self.has_left():
            raise shutting_down()
        claim.key, claim.priority = call.key_name, _stated_priority(call.key, self.headers)
        has_come = self._connection.body_has_come
        body = await gateway.bodies.read(claim, self._receive, self.headers, gateway.config, has_come)
        if issubclass(self._api, Transcription):
            request: Request = await gateway.bodies.work_on(body, partial(_transcription, self._api, self.headers))
        else:
            request = await gateway.bodies.parse(claim, body, self._parse)
        self._client.request = request
        return request

    async def admit(self, priority: Priority) -> Sink | None:
        if not self._client.needs_lane:
            return None
        await self._gateway.capacity.admit(self._claim, priority)
        return self._client

    async def finish(self) -> None:
        await self._client.finish()

    def release(self) -> None:
        self._connection.on_lost = None
        self._gateway.capacity.release(self._claim)
        self._client.close()

    def has_left(self) -> bool:
        return self._connection.output.is_closing()

    async def refuse(self, refusal: Refusal) -> None:
        await self._client.refuse(refusal, self._api)

    def reply_id(self) -> str | None:
        return self._client.reply_id


def _transcription(api: type[Transcription], headers: dict[str, str], body: bytes) -> Transcription:
    parser = FormParser(headers.get("content-type", ""))
    file = b"".join(parser.feed(body))
    form = parser.close()
    fields = {name: values if len(values) > 1 else values[0] for name, values in form.values.items()}
    return api(encode(fields), Sound.of(file, form.filename))


def _stated_priority(key: Key | None, headers: dict[str, str]) -> Priority | None:
    """The priority that the key and the header give, which is known before the body is read."""
    names = (key and key.priority, headers.get("x-pacelane-priority", "").lower())
    return min((PRIORITIES[name] for name in names if name and name in PRIORITIES), default=None)
