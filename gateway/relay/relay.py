"""Finds the route that a request names, and answers it there, whatever the route is made of."""

import asyncio
import difflib
import time
from dataclasses import replace

from gateway.core.route import DEFAULT_SETTINGS, Route
from gateway.domain import Api, Refusal, State, invalid
from gateway.protocols.adapter import Adapter
from gateway.protocols.chat import Chat
from gateway.relay.call import PRIORITIES, Call, Outlet, may_use, split_suffix
from gateway.relay.counting import count_tokens
from gateway.relay.demand import demand_of
from gateway.relay.dispatch import Dispatcher
from gateway.relay.lanes import LaneRequest
from gateway.relay.offload import off_loop_if_large
from gateway.relay.steps import run_steps
from gateway.runtime.driver import Driver

LOOK_AGAIN = 0.1  # seconds between looks for a model that a loading server may yet list


class Relay:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._fleet = driver.fleet
        self._dispatcher = Dispatcher(self.answer)

    async def resolve(self, call: Call, model: str, wait: bool = True) -> tuple[Route, str | None]:
        """The route, and the floor suffix if there is one."""
        fleet, began = self._fleet, time.monotonic()
        while True:
            name, suffix = split_suffix(model, fleet.names)
            if name in fleet.names:
                route = fleet.routes[fleet.names[name]]
                call.record.route = route.name
                if not may_use(call.key, route.name, fleet.names):
                    raise Refusal(403, "route_forbidden", f"This key may not use `{name}`.", param="model")
                return route, suffix
            silent = [lane for lane in fleet.undiscovered() if lane.server.state is not State.UP]
            loading = any(lane.state is State.LOADING for lane in silent) or self._driver.scheduler.rebuilding
            if not (wait and loading and time.monotonic() - began < DEFAULT_SETTINGS.max_wait):
                break
            await asyncio.sleep(LOOK_AGAIN)
        shown = model[:100].encode(errors="replace").decode()
        if silent:
            why = "; ".join(f"{lane.name}: {lane.state} {lane.condition.detail}".strip() for lane in silent[:20])
            raise Refusal(503, "no_lane_available", f"No server that is up has `{shown}`. {why}.", retry_after=2)
        allowed = [name for name, route in fleet.names.items() if may_use(call.key, route, fleet.names)]
        nearest = ", ".join(difflib.get_close_matches(shown, allowed, n=5, cutoff=0))
        hint = f"The nearest routes are: {nearest}." if nearest else "There is no route for this key."
        raise Refusal(404, "model_not_found", f"There is no model `{shown}`. {hint}", param="model")

    async def answer(self, call: Call, adapter: Adapter, name: str, outlet: Outlet, part: str | None = None) -> bytes:
        """Returns the last bytes for `outlet`: the end of a stream, or a whole reply."""
        if (route := self._fleet.routes.get(name)) is None:
            raise Refusal(404, "model_not_found", f"The route `{name}` has been removed.", param="model")
        settings = route.settings
        if not (settings.dispatch or settings.steps):
            if adapter.api is Api.COUNT_TOKENS:
                return await count_tokens(self._driver, call, adapter, name, outlet)
            size = sum(map(len, adapter.text.pieces))
            demand = await off_loop_if_large(size, lambda: demand_of(call, adapter, route, final=part is None))
            return await LaneRequest(self._driver, call, adapter, demand, route, outlet, part).run()
        if not isinstance(adapter, Chat):
            raise invalid(f"`{name}` is a route of {settings.kind}, which serves only /v1/chat/completions.", "model")
        if call.priority is None and "priority" in settings.model_fields_set:
            call = replace(call, priority=PRIORITIES[settings.priority])
        if settings.dispatch:
            ask = self._fleet.routes[settings.dispatch.ask]
            return await self._dispatcher.run(call, adapter, name, settings.dispatch, ask, outlet, part)
        for index, each in enumerate(settings.steps):  # no step's work is done for a request that a later one refuses
            if (used := self._fleet.routes[each.route]).lanes:
                final = part is None and index == settings.author
                self._driver.refuse_if_hopeless(demand_of(call, adapter, used, final, sized=False))
        heartbeat = self._fleet.config.timeouts.heartbeat
        return await run_steps(self.answer, call, adapter, settings, outlet, part, heartbeat)
