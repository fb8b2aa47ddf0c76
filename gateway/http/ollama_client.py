"""A client of Ollama's own API. The relay sees an OpenAI request, and what it writes is translated on the way out."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec
from litestar import Litestar

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.route import Route
from gateway.domain import State
from gateway.http.asgi import Send
from gateway.http.client import EVENTS, Client
from gateway.protocols.fields import encode
from gateway.protocols.ollama.native import ENGINE, OllamaForm
from gateway.protocols.ollama.replies import Reply, error_of
from gateway.protocols.ollama.requests import translate
from gateway.protocols.request import Request
from gateway.relay.call import split_suffix


class OllamaClient(Client):
    stream_headers = ((b"content-type", b"application/x-ndjson"), *EVENTS[1:])
    _reply: Reply  # once the request has been read

    def __init__(self, send: Send, scope: Any, ids: dict[str, str], max_buffer: int) -> None:
        super().__init__(send, scope, ids, max_buffer)
        self._fleet: Fleet = Litestar.from_scope(scope).state.gateway.driver.fleet
        self._only_loads = False

    def read(self, endpoint: str, names: Collection[str], data: bytes) -> Request:
        asked = translate(endpoint, data)
        model, form = route_name(asked.body["model"], names), asked.form
        self._reply = Reply(endpoint, asked.body["model"], time.time())
        self.reply_id = ""  # Ollama's replies have none
        self._only_loads = form.only_loads
        if route := self._fleet.routes.get(self._fleet.names.get(split_suffix(model, names)[0], "")):
            self.needs_lane = not (form.only_loads and _is_loaded(self._fleet, route, form))
            # Only Ollama leaves these vectors unnormalised, and an index must not get both kinds.
            if form.endpoint == "embeddings" and _may_have_ollama(route):
                form = replace(form, essential="/api/embeddings")
        request = asked.protocol(encode(asked.body | {"model": model}))
        request.native = form
        return request

    async def write(self, data: bytes) -> None:
        await super().write(self._reply.stream(data, time.time()))

    async def _end(self, last: bytes, status: int = 200) -> None:
        if status != 200:
            last = encode(error_of(msgspec.json.decode(last)))
        elif self._only_loads:
            last = self._reply.loaded(time.time())
        elif self.request and self.request.stream:
            last = self._reply.stream(last, time.time())
        else:
            last = self._reply.whole(last, time.time())
        await super()._end(last, status)


def _may_have_ollama(route: Route) -> bool:
    return any(lane.server.engine.name == ENGINE or not lane.server.report.identified for lane in route.all_lanes)


def _is_loaded(fleet: Fleet, route: Route, form: OllamaForm) -> bool:
    """Whether a request to load the route's model would change nothing."""
    if parts := route.settings.parts(asked=False):
        return all(_is_loaded(fleet, fleet.routes[part], form) for part in parts)
    says_how = bool(form.options or "keep_alive" in form.fields)  # which only Ollama heeds
    ready = [lane for lane in route.lanes if lane.state is State.UP and lane.loaded]
    return any(not (says_how and lane.server.engine.name == ENGINE) for lane in ready)


def route_name(model: str, names: Collection[str]) -> str:
    """To Ollama's clients, `chat`, `Chat` and `chat:latest` are one name. A floor, as in `chat@40`, is kept."""
    if model in names:
        return model
    name, at, suffix = model.rpartition("@")
    if found := _spelled(model, names):
        return found
    return f"{found}@{suffix}" if at and (found := _spelled(name, names)) else model


def _spelled(model: str, names: Collection[str]) -> str | None:
    """Of several names that differ only in case, the exact one wins."""
    if exact := next((name for name in (model, model.removesuffix(":latest")) if name in names), None):
        return exact
    wanted = model.casefold().removesuffix(":latest")
    return min((name for name in list(names) if name.casefold().removesuffix(":latest") == wanted), default=None)
