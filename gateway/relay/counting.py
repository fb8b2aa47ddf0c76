"""Has engines count a prompt's tokens: where an estimate cannot tell whether it fits, and for a client that asks.

Counting uses no slot, so it takes no lease and never waits behind answers.
"""

import asyncio
from collections import defaultdict
from contextlib import suppress

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.domain import Api, Code, Demand, Kind, Reason, State
from gateway.engines.faults import Fault, LaneRefusal, ReadingReply
from gateway.engines.openai import Engine
from gateway.protocols.request import Request, Source
from gateway.relay.call import Call, Sink
from gateway.runtime.discovery import Discovery
from gateway.runtime.driver import Driver
from gateway.telemetry import record

NEAR = 0.8  # of a context
BYTES_PER_TOKEN = 3  # of thinking that has not been read
HOPELESS = 8  # a prompt estimated at this many contexts is not worth an exact count


def worth_counting(request: Request, demand: Demand, route: Route) -> bool:
    """Whether the prompt could be near a lane's context. It is quick, as no token is shorter than a byte."""
    prompt = demand.prompt
    most = prompt.length + prompt.fixed + prompt.old_thinking + request.text.unread_bytes + (demand.max_tokens or 0)
    return most >= route.least_context and not (demand.counted or request.text.media or request.text.batch)


async def count_prompt(request: Request, demand: Demand, route: Route, discovery: Discovery) -> dict[str, int]:
    """The prompt's tokens on each lane whose limit it is near. Lanes of one model and build are asked once."""
    alike: defaultdict[object, list[Lane]] = defaultdict(list)
    for lane in route.all_lanes:
        if lane.state is State.UP and _is_near_limit(
            request, demand, lane, engine := discovery.watcher_of(lane).engine
        ):
            alike[engine.name, lane.model, lane.facts and lane.facts.build].append(lane)
    counted: dict[str, int] = {}

    async def count(lanes: list[Lane]) -> None:
        with suppress(Fault):  # the lane will say so itself, if the prompt is too long
            body = request.for_lane(lanes[0].model, request.stream)
            if tokens := await discovery.watcher_of(lanes[0]).engine.count(body, request.api):
                counted.update(dict.fromkeys((lane.name for lane in lanes), tokens))

    await asyncio.gather(*map(count, alike.values()))
    return counted


def _is_near_limit(request: Request, demand: Demand, lane: Lane, engine: Engine) -> bool:
    if not (lane.context and lane.loaded and engine.counts):
        return False
    at_most = lane.profile.tokenizer.at_most(demand.prompt)
    without_thinking = at_most - demand.prompt.unsure - demand.prompt.old_thinking
    with_thinking = at_most + request.text.unread_bytes / BYTES_PER_TOKEN
    output = (demand.max_tokens or 0) if engine.limit_must_fit else 0
    return with_thinking + output >= NEAR * lane.context and without_thinking < HOPELESS * lane.context


async def count_tokens(driver: Driver, call: Call, request: Request, route: str, sink: Sink) -> None:
    """Answers /v1/messages/count_tokens from the first lane that can."""
    failed: dict[str, Reason] = {}
    while True:
        lane = driver.any_able(Demand(call.record.id, route, api=Api.COUNT_TOKENS, failed=failed))
        watcher = driver.discovery.watcher_of(lane)
        entry = record.Attempt(lane.name, lane.server.engine.name, lane.model, route)
        call.record.attempts.append(entry)
        sink.headers["x-pacelane-lane"] = lane.name
        body, headers = request.for_lane(lane.model, stream=False), call.trace.start_attempt(call.headers)
        try:
            data = await watcher.connection.fetch(f"/v1/{request.api}", body, lane.timeouts.idle, headers)
            with ReadingReply():
                reply = request.read_whole(data, Source())
        except Fault as fault:
            entry.outcome = fault.summary
            if fault.kind is Kind.REFUSED:
                raise LaneRefusal(fault) from None
            code = Code.UNSUPPORTED if fault.kind is Kind.UNSUPPORTED else Code.FAILED
            failed[lane.name] = Reason(code, lane.name, fault.summary)
        else:
            entry.outcome = record.OK
            sink.end_with(reply.data)
            return
        finally:
            call.trace.end_attempt(entry)
