"""The handler of every inference API. It is one of litestar's raw ASGI handlers, since its `Stream` costs too much."""

import asyncio
import logging
import secrets
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

from litestar import asgi
from litestar.exceptions import MethodNotAllowedException
from litestar.handlers import ASGIRouteHandler

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.route import Route
from gateway.domain import Api, Priority, Refusal
from gateway.http.asgi import Receive, Send
from gateway.http.client import Client, id_headers
from gateway.http.connection import connection_of
from gateway.http.gateway import Gateway
from gateway.http.ollama_client import OllamaClient
from gateway.http.overload import Claim
from gateway.protocols import PROTOCOLS
from gateway.protocols.ollama.requests import TRANSLATORS
from gateway.protocols.reply_id import LONGEST_ID
from gateway.protocols.request import Request
from gateway.relay.call import PRIORITIES, Call
from gateway.relay.errors import without_frames
from gateway.runtime.quotas import Meter
from gateway.telemetry.record import CLIENT_LEFT, Record
from gateway.telemetry.unfinished import Unfinished

log = logging.getLogger("pacelane")


def new_request_id() -> str:
    return f"req_{secrets.token_hex(10)}"


def routes(gateway: Gateway) -> list[ASGIRouteHandler]:
    own = [_route(gateway, f"/v1/{name}", api) for name, api in PROTOCOLS.items()]
    ollama = {name: PROTOCOLS[Api.EMBEDDINGS if name.startswith("embed") else Api.CHAT] for name in TRANSLATORS}
    return own + [_route(gateway, f"/api/{name}", api, name) for name, api in ollama.items()]


def _route(gateway: Gateway, path: str, api: type[Request], ollama: str = "") -> ASGIRouteHandler:
    """`ollama` names an endpoint of Ollama's own API, whose requests are translated for `api`."""

    @asgi(path, copy_scope=False)
    async def handler(scope: Any, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            raise MethodNotAllowedException
        await _serve(gateway, api, ollama, scope, receive, send)

    return handler


async def _serve(gateway: Gateway, api: type[Request], ollama: str, scope: Any, receive: Receive, send: Send) -> None:
    """The key is checked here and not by a guard, so that a refusal gets a record and its API's shape."""
    connection = connection_of(scope)
    headers = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
    record = Record(new_request_id(), api.api, client_id=_client_id(headers))
    call = Call(record, gateway.spans.begin(record, headers))
    ids = id_headers(record.id, f"/v1/{api.api}")
    client = (OllamaClient if ollama else Client)(send, scope, ids, gateway.config.limits.max_buffer_bytes)
    parse: Callable[[bytes], Request] = api
    if isinstance(client, OllamaClient):
        parse = partial(client.read, ollama, gateway.driver.fleet.names)
    task, claim, refusal = asyncio.current_task(), Claim(record.id), None
    assert task
    connection.on_lost = task.cancel
    gateway.running[record.id] = Unfinished(record, lambda: client.reply_id, task.cancel)
    try:
        call.key_name, call.key = gateway.access.authenticate(headers)
        if gateway.stopping or connection.transport.is_closing():
            raise _shutting_down()
        claim.key, claim.priority = call.key_name, _stated_priority(call, headers)
        body = await gateway.bodies.read(claim, receive, headers, gateway.config, connection.body_has_come)
        client.request = request = await gateway.bodies.parse(claim, body, parse)
        record.api, record.stream = request.api, request.stream
        route, suffix = await gateway.relay.resolve(call, request.model)
        call.read_terms(headers, request.body, suffix)
        if call.key:
            call.meter = Meter(gateway.quotas, call.key_name, call.key.quota, record)
            await call.meter.arrive()
        if client.needs_lane:
            priority = _priority_of_route(gateway.driver.fleet, route) if call.priority is None else call.priority
            await gateway.capacity.admit(claim, priority)
            await gateway.relay.serve(call, request, route.name, client)
        await client.finish()
    except Refusal as error:
        refusal = without_frames(error)
    except asyncio.CancelledError:
        task.uncancel()
        refusal = _shutting_down()
    except Exception as error:
        # An exception's own words may quote the prompt, so only its type and place are logged.
        log.error("%s failed with %s:\n%s", record.id, type(error).__name__, _place_of(error))
        refusal = Refusal(500, "internal_error", "The gateway failed. Its log has the details.")
    finally:
        connection.on_lost = None
        del gateway.running[record.id]
        gateway.capacity.release(claim)
        client.close()
    if refusal:
        left = connection.transport.is_closing()
        record.status, record.error = (CLIENT_LEFT, "client_left") if left else (refusal.status, refusal.code)
        await client.refuse(refusal, api)
    record.key, record.reply_id = call.key_name or None, client.reply_id or None
    record.close()
    if call.meter:
        call.meter.close()
    call.trace.end()
    gateway.journal.add(record)


def _stated_priority(call: Call, headers: dict[str, str]) -> Priority | None:
    """What the key and the header say, which is known before the body is read."""
    names = (call.key and call.key.priority, headers.get("x-pacelane-priority", "").lower())
    return min((PRIORITIES[name] for name in names if name and name in PRIORITIES), default=None)


def _priority_of_route(fleet: Fleet, route: Route) -> Priority:
    """A route that is made of others, and has no priority of its own, has the lowest of theirs."""
    settings = route.settings
    if settings.kind == "lanes" or "priority" in settings.model_fields_set:
        return PRIORITIES[settings.priority]
    parts = (fleet.routes[name] for name in settings.parts(asked=False) if name in fleet.routes)
    return min((_priority_of_route(fleet, part) for part in parts), default=Priority.NORMAL)


def _client_id(headers: dict[str, str]) -> str | None:
    """OpenAI's own API takes it under the second name."""
    sent = headers.get("x-request-id") or headers.get("x-client-request-id") or ""
    return sent.encode("latin-1").decode(errors="replace")[:LONGEST_ID] or None  # UTF-8, as in the URL that finds it


def _shutting_down() -> Refusal:
    return Refusal(503, "shutting_down", "This gateway is shutting down.", retry_after=1)


def _place_of(error: Exception) -> str:
    return "Traceback:\n" + "".join(traceback.format_tb(error.__traceback__))
