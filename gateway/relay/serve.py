"""A request's whole life, whoever sent it: its key, route, quota, answer, trace and record."""

import asyncio
import logging
import secrets
import traceback
from collections.abc import Mapping
from typing import Protocol

from gateway.config.models import Key
from gateway.core.fleet.route import Route
from gateway.domain import Api, Priority, Refusal, shutting_down, without_frames
from gateway.protocols.reply_id import LONGEST_ID
from gateway.protocols.request import Request
from gateway.relay.attribution import tag_in, user_in_body, user_in_headers
from gateway.relay.call import PRIORITIES, Call, Sink
from gateway.relay.relay import Relay
from gateway.relay.routing import route_for_infill
from gateway.runtime.driver import Driver
from gateway.runtime.quotas import Meter, Quotas
from gateway.telemetry.journal import Journal, Unfinished
from gateway.telemetry.record import CLIENT_LEFT, Record
from gateway.telemetry.spans import Spans

log = logging.getLogger("pacelane")


class Caller(Protocol):
    """Where one request comes from, such as an HTTP client. `Requests.serve` calls the methods in this order.

    Those up to `finish` may raise a Refusal.
    """

    def authenticate(self) -> tuple[str, Key | None]:
        """Returns the key's name and settings: an empty name and None on a gateway with no keys."""

    async def read(self, call: Call) -> Request:
        """Reads and parses the request."""

    async def admit(self, priority: Priority) -> Sink | None:
        """Returns where the answer goes once the request may queue, or None if the caller needs no lane for it."""

    async def finish(self) -> None:
        """Delivers the end of the answer."""

    def release(self) -> None:
        """Frees what the request holds. Called once, however it ends."""

    def has_left(self) -> bool:
        """Whether nobody waits for the answer any more."""

    async def refuse(self, refusal: Refusal) -> None:
        """Delivers an error in place of the answer, or of its rest."""

    def reply_id(self) -> str | None:
        """The id in the answer, once the caller has had it. May be called at any time."""


class Requests:
    """Serves requests, and owns the list of those that have not ended."""

    def __init__(
        self, driver: Driver, quotas: Quotas, spans: Spans, journal: Journal, running: dict[str, Unfinished]
    ) -> None:
        self.relay = Relay(driver)
        self._fleet = driver.fleet
        self._quotas = quotas
        self._spans = spans
        self._journal = journal
        self._running = running

    async def serve(self, request_id: str, api: Api, headers: Mapping[str, str], caller: Caller) -> Record:
        """Answers or refuses one request, charges its key, and returns the record that it has filed.

        `headers` hold the request's terms and trace context, under lower-case names. Cancelling the task ends the
        request, which is then refused and recorded like any other.
        """
        record = Record(request_id, api, client_id=_client_id(headers))
        call = Call(record, self._spans.begin(record, headers))
        task, refusal = asyncio.current_task(), None
        assert task
        self._running[request_id] = Unfinished(record, caller.reply_id, task.cancel)
        try:
            call.key_name, call.key = caller.authenticate()
            call.cache_group = self._fleet.config.cache_group_of(call.key_name, call.key)
            record.user, record.tag = user_in_headers(headers), tag_in(headers)
            request = await caller.read(call)
            record.user = record.user or user_in_body(request.body)
            record.api, record.stream = request.api, request.stream
            is_unnamed = request.api is Api.INFILL and not request.model
            model = route_for_infill(self._fleet, call.key) if is_unnamed else request.model
            route, suffix = await self.relay.resolve(call, model)
            call.read_terms(headers, request.body, suffix)
            if call.key:
                call.meter = Meter(self._quotas, call.key_name, call.key.quota, record)
                await call.meter.arrive()
            if sink := await caller.admit(self._priority_of(route) if call.priority is None else call.priority):
                await self.relay.serve(call, request, route.name, sink)
            await caller.finish()
        except Refusal as error:
            refusal = without_frames(error)
        except asyncio.CancelledError:
            task.uncancel()
            refusal = shutting_down()
        except Exception as error:
            refusal = internal_error(request_id, error)
        finally:
            del self._running[request_id]
            caller.release()
        if refusal:
            left = caller.has_left()
            record.status, record.error = (CLIENT_LEFT, "client_left") if left else (refusal.status, refusal.code)
            await caller.refuse(refusal)
        record.key, record.reply_id = call.key_name or None, caller.reply_id() or None
        record.close()
        if call.meter:
            call.meter.close()
        call.trace.end()
        self._journal.add(record)
        return record

    def _priority_of(self, route: Route) -> Priority:
        """The route's own priority. One that is made of others, and states none, has the lowest of theirs."""
        settings, routes = route.settings, self._fleet.routes
        if settings.kind == "lanes" or "priority" in settings.model_fields_set:
            return PRIORITIES[settings.priority]
        parts = (routes[name] for name in settings.parts(asked=False) if name in routes)
        return min(map(self._priority_of, parts), default=Priority.NORMAL)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(10)}"


def _client_id(headers: Mapping[str, str]) -> str | None:
    """The client's own id for the request. OpenAI's API takes it under the second name."""
    sent = headers.get("x-request-id") or headers.get("x-client-request-id") or ""
    # Headers are read as Latin-1. The id is UTF-8, as in the URL that finds it.
    return sent.encode("latin-1", "replace").decode(errors="replace")[:LONGEST_ID] or None


def internal_error(what: str, error: Exception) -> Refusal:
    """Logs a bug by its type and place alone, since an exception's own words may quote the prompt."""
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s failed with %s:\nTraceback:\n%s", what, type(error).__name__, place)
    return Refusal(500, "internal_error", "The gateway failed. Its log has the details.")
