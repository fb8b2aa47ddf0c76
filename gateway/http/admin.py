"""/admin: status, dry runs, draining, calibration and a test alert."""

from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, TypeVar

from litestar import Response, Router, get, post
from litestar.params import QueryParameter
from litestar.response import Stream
from msgspec.structs import replace

from gateway.core.fleet.lane import Lane
from gateway.core.fleet.route import Route
from gateway.domain import Prompt, Refusal
from gateway.http.asgi import path_as_sent
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest, admin_key, gateway_of
from gateway.http.overload import Claim
from gateway.protocols.chat.request import Chat
from gateway.protocols.fields import encode
from gateway.protocols.stream import openai_error
from gateway.relay.call import Call
from gateway.relay.demand import demand_of
from gateway.relay.serve import new_request_id
from gateway.runtime.calibration import calibrate
from gateway.telemetry.journal import SHOWN_RECORDS
from gateway.telemetry.record import Record
from gateway.telemetry.spans import Trace

T = TypeVar("T")

PromptTokens = Annotated[int | None, QueryParameter(ge=0, lt=10**9)]


def json(value: object) -> Response[bytes]:
    return Response(encode(value), media_type="application/json", headers={"cache-control": "no-store"})


async def read_json(request: AnyRequest, parser: Callable[[bytes], T]) -> T:
    """The body of a request that needs no lane."""
    gateway, claim = gateway_of(request), Claim(new_request_id())
    try:
        body = await gateway.bodies.read(claim, request.receive, request.headers, gateway.config)
        return await gateway.bodies.parse(claim, body, parser)
    finally:
        gateway.capacity.release(claim)


@get("/status")
async def status(request: AnyRequest) -> Response[bytes]:
    gateway = gateway_of(request)
    await gateway.driver.census.refresh(gateway.driver.fleet.lanes.values())
    findings = [finding._asdict() for finding in (*gateway.journal.findings(), *gateway.findings())]
    return json(gateway.status() | {"findings": findings, "requests": gateway.journal.latest(SHOWN_RECORDS)})


@post("/explain", status_code=200)
async def dry_run(request: AnyRequest, prompt_tokens: PromptTokens = None) -> Response[bytes]:
    gateway = gateway_of(request)
    chat = await read_json(request, Chat)
    unwritten = Record("explain", Chat.api)
    call = Call(unwritten, Trace(unwritten, {}))
    route, suffix = await gateway.requests.relay.resolve(call, chat.model, wait=False)
    call.read_terms(request.headers, chat.body, suffix)
    return json(_explain(gateway, call, chat, route, prompt_tokens, final=True))


def _explain(gateway: Gateway, call: Call, chat: Chat, route: Route, size: int | None, final: bool) -> dict[str, Any]:
    settings, driver = route.settings, gateway.driver
    demand = demand_of(call, chat, route, final)
    if size is not None:
        counted = {lane.name: max(size, 1) for lane in route.all_lanes}
        demand = replace(demand, prompt=Prompt(fixed=size), counted=counted)
    if settings.kind == "lanes":
        return driver.explain(route, demand)
    names = settings.parts(asked=True)
    finals = [number > 0 if settings.dispatch else number == settings.author for number in range(len(names))]
    parts = [
        _explain(gateway, call, chat, driver.fleet.routes[name], size, final and last)
        for name, last in zip(names, finals, strict=True)
    ]
    first, rest = names[0], ", ".join(names[1:])
    message = (
        f"It asks {first} to choose from: {rest}." if settings.dispatch else f"It runs, in order: {', '.join(names)}."
    )
    summary: dict[str, Any] = {
        "route": route.name,
        "floor": demand.floor,
        "message": message,
        "lane": None,
        "lanes": [],
        "parts": parts,
    }
    if settings.dispatch:
        return parts[names.index(settings.dispatch.default, 1)] | summary
    # Its first token comes after whole answers of earlier steps, whose lengths are not known.
    summary |= {"start_within": demand.start_within, "predicted_start": None, "late": None}
    return next((part for part in parts if part["outcome"] == "refuse"), parts[0]) | summary


@post("/lanes/{tail:path}", status_code=200)
async def lane_action(request: AnyRequest) -> Response[Any]:
    gateway = gateway_of(request)
    name, _, action = path_as_sent(request.scope).removeprefix("/admin/lanes/").rpartition("/")
    fleet = gateway.driver.fleet
    if action not in ("drain", "resume", "calibrate"):
        raise Refusal(404, "not_found", "A lane's actions are drain, resume and calibrate.")
    if not (lanes := fleet.named(name)):
        raise Refusal(404, "lane_not_found", f"There is no lane `{name}`. The lanes are: {', '.join(fleet.lanes)}.")
    if action == "calibrate":
        return Stream(_calibration(gateway, lanes), media_type="application/x-ndjson")
    await gateway.driver.drain(name, action == "drain")
    streams = sum(len(lane.gateway_leases) + lane.paused_answers for lane in (*lanes, *fleet.finishing(name)))
    return json({"lane": name, "state": lanes[0].state, "streams": streams})


async def _calibration(gateway: Gateway, lanes: list[Lane]) -> AsyncIterator[bytes]:
    try:
        for lane in lanes:
            async for news in calibrate(gateway.driver, lane):
                yield encode(news) + b"\n"
    except Refusal as refusal:
        yield encode(openai_error(refusal)) + b"\n"


@post("/alerts/test", status_code=200)
async def test_alert(request: AnyRequest) -> Response[bytes]:
    return json({"object": "alert", **await gateway_of(request).alerts.send_test()})


router = Router("/admin", route_handlers=[status, dry_run, lane_action, test_alert], guards=[admin_key])
