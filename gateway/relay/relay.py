"""Finds the route that a request names, and answers it there, whatever the route is made of."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import cast

from gateway.core.fleet.route import DEFAULT_SETTINGS, Route
from gateway.domain import Api, Refusal, State, invalid
from gateway.protocols.chat.request import Chat
from gateway.protocols.request import Request
from gateway.relay.call import PRIORITIES, Call, Sink, split_suffix
from gateway.relay.counting import count_tokens
from gateway.relay.demand import demand_of
from gateway.relay.dispatch import Dispatcher
from gateway.relay.lanes import serve_on_lanes
from gateway.relay.offload import off_loop_if_large
from gateway.relay.reach import has_media_urls, keep_from_engine
from gateway.relay.routing import names_a_route, route_for, silent_lanes
from gateway.relay.settings import apply, changes_requests
from gateway.relay.steps import Steps
from gateway.relay.trimming import HISTORY_FIELDS, Trimmed, serve_trimmed
from gateway.runtime.driver import Driver

LOOK_AGAIN = 0.1  # seconds between looks for a model that a loading server may yet list


class Relay:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._fleet = driver.fleet
        self._dispatcher = Dispatcher(self.serve)

    async def resolve(self, call: Call, model: str, wait: bool = True) -> tuple[Route, str | None]:
        """Returns the route that `model` names and its floor suffix, or raises a Refusal.

        With `wait`, an unknown name is looked for again while a server that may list it is loading.
        """
        fleet, began = self._fleet, time.monotonic()
        while wait and not names_a_route(fleet, model) and time.monotonic() - began < DEFAULT_SETTINGS.max_wait:
            if not (
                any(lane.state is State.LOADING for lane in silent_lanes(fleet)) or self._driver.scheduler.rebuilding
            ):
                break
            await asyncio.sleep(LOOK_AGAIN)
        name, suffix = split_suffix(model, fleet.names)
        call.record.route = fleet.names.get(name)
        return route_for(fleet, call.key, name), suffix

    async def serve(self, call: Call, request: Request, name: str, sink: Sink, part: str | None = None) -> str:
        """Writes the answer of the route `name` to `sink`, or raises a Refusal. Returns a chat answer's text."""
        if (route := self._fleet.routes.get(name)) is None:
            raise Refusal(404, "model_not_found", f"The route `{name}` has been removed.", param="model")
        if call.key:
            keep_from_engine(request)
            await self._check_media(call, request, route)
        if route.settings.dispatch or route.settings.steps:
            return await self._serve_on_routes(call, request, route, sink, part)
        if changes_requests(route.settings):
            size = sum(map(len, request.text.pieces))
            request = await off_loop_if_large(size, partial(apply, route.settings, request))
        if request.api is Api.COUNT_TOKENS:
            await count_tokens(self._driver, call, request, name, sink)
            return ""
        if route.settings.overflow == "trim" and request.api in HISTORY_FIELDS:
            return await serve_trimmed(request, route, partial(self._serve_trimmed, call, route, sink, part))
        return await serve_on_lanes(self._driver, call, request, route, sink, part)

    async def _check_media(self, call: Call, request: Request, route: Route) -> None:
        if await has_media_urls(request) and not (call.media_urls or self._may_allow_media_urls(route)):
            raise invalid(f"Send media as a data: URL. `{route.name}` takes no other, as its `media_urls` is off.")

    def _may_allow_media_urls(self, route: Route) -> bool:
        """Whether the route allows them, or one of those that it is made of does. That one checks again."""
        parts = (self._fleet.routes[name] for name in route.settings.parts(asked=False))
        return route.settings.media_urls or any(map(self._may_allow_media_urls, parts))

    async def _serve_trimmed(self, call: Call, route: Route, sink: Sink, part: str | None, trimmed: Trimmed) -> str:
        call.record.trimmed = max(call.record.trimmed, trimmed.dropped)  # of several steps, the most
        sink.headers["x-pacelane-trimmed"] = str(trimmed.dropped or "")
        return await serve_on_lanes(self._driver, call, trimmed.request, route, sink, part)

    async def _serve_on_routes(self, call: Call, request: Request, route: Route, sink: Sink, part: str | None) -> str:
        name, settings = route.name, route.settings
        if request.api is not Api.CHAT:
            raise invalid(f"`{name}` is a route of {settings.kind}, which serves only /v1/chat/completions.", "model")
        chat = cast(Chat, request)
        if call.priority is None and "priority" in settings.model_fields_set:
            call = replace(call, priority=PRIORITIES[settings.priority])
        if settings.media_urls:
            call = replace(call, media_urls=True)
        if settings.dispatch:
            ask = self._fleet.routes[settings.dispatch.ask]
            return await self._dispatcher.run(call, chat, name, settings.dispatch, ask, sink, part)
        if chat.native and (essential := chat.native.essential):
            raise invalid(f"`{name}` is a route of steps, which cannot honour `{essential}`.", essential)
        for index, each in enumerate(settings.steps):  # no step's work is done for a request that a later one refuses
            used = self._fleet.routes[each.route]
            if call.key and each.prompt is None:
                await self._check_media(call, chat, used)
            if used.lanes:
                final = part is None and index == settings.author
                self._driver.refuse_if_hopeless(demand_of(call, chat, used, final, sized=False))
        return await Steps(self.serve, call, chat, settings, sink, part).run(self._fleet.config.timeouts.heartbeat)
