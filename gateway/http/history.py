"""/admin's questions about the past: records, usage and outages."""

import asyncio
import time
from typing import Annotated

import msgspec
from litestar import Response, Router, get
from litestar.params import FromQuery, QueryParameter

from gateway.cluster.names import Kept
from gateway.domain import Refusal, invalid
from gateway.http.admin import json
from gateway.http.asgi import path_as_sent
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest, admin_key, gateway_of
from gateway.telemetry.history.gaps import caveat
from gateway.telemetry.history.query import (
    MOST_RECORDS,
    MOST_WANTED,
    SUBJECTS,
    USUAL_LIMIT,
    Filter,
    Promise,
    UsageQuery,
    parse_grouping,
    parse_time,
)
from gateway.telemetry.history.report import usage_report
from gateway.telemetry.history.usage import NAMES

RECORD_DELAY_SECONDS = 1.3  # that another replica may take to hand a record to Redis
Text = FromQuery[str | None]


@get("/requests/{name:path}")
async def record(request: AnyRequest) -> Response[bytes]:
    gateway, name = gateway_of(request), path_as_sent(request.scope).removeprefix("/admin/requests/")
    deadline = time.monotonic() + RECORD_DELAY_SECONDS * gateway.driver.ledger.shared
    line = await _recent(gateway, name) or await gateway.lookup.find(name)
    while line is None and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
        line = await _recent(gateway, name)
    if line is None:
        message = "No request in the history has this id. One that still runs is not in it."
        raise Refusal(404, "request_not_found", f"{message} {gateway.history.status()['problem'] or ''}".rstrip())
    return json(msgspec.Raw(line))


async def _recent(gateway: Gateway, request_id: str) -> bytes | None:
    """Redis has the latest records even of a replica that has gone."""
    return gateway.journal.find(request_id) or await gateway.driver.ledger.fetch(Kept.RECORDS, request_id)


@get("/unfinished")
async def unfinished(request: AnyRequest, name: Annotated[str, QueryParameter(name="id")]) -> Response[bytes]:
    return json({"unfinished": [msgspec.Raw(line) for line in await gateway_of(request).lookup.find_unfinished(name)]})


@get("/requests")
async def records(
    request: AnyRequest,
    key: Text = None,
    user: Text = None,
    tag: Text = None,
    route: Text = None,
    lane: Text = None,
    model: Text = None,
    status: Annotated[int | None, QueryParameter(ge=100, le=599)] = None,
    missed: FromQuery[Promise | None] = None,
    since: Text = None,
    until: Text = None,
    limit: Annotated[int, QueryParameter(ge=1, le=MOST_RECORDS)] = USUAL_LIMIT,
) -> Response[bytes]:
    _refuse_unknown(request, *Filter.__struct_fields__)
    start, end = _time(since, "since"), _time(until, "until")
    wanted = Filter(key, route, lane, model, status, missed, start, end, limit + 1, user, tag)
    found, complete = await gateway_of(request).lookup.search(wanted)
    page = {"requests": [msgspec.Raw(line) for line in found[:limit]], "more": len(found) > limit}
    return json(page | caveat(complete))


@get("/usage")
async def usage(request: AnyRequest, since: Text = None, until: Text = None) -> Response[bytes]:
    _refuse_unknown(request, "by", "since", "until", *SUBJECTS)
    query = UsageQuery(_grouping(request), _time(since, "since"), _time(until, "until"), _wanted_names(request))
    gateway = gateway_of(request)
    gathered = await gateway.lookup.gather_usage()
    gateway.journal.flush()
    report, whole = await gateway.history.ask_about(
        lambda database: usage_report(database, query), lambda gaps, _: gaps.in_usage(query.since, query.until)
    )
    return json(report | caveat(gathered and whole))


def _grouping(request: AnyRequest) -> list[str]:
    try:
        return parse_grouping(request.query_params.getall("by", []))
    except ValueError as error:
        raise invalid(f"`by` is not a grouping: {error}.", "by") from None


def _wanted_names(request: AnyRequest) -> dict[str, list[str]]:
    only = {subject: request.query_params.getall(subject) for subject in SUBJECTS if subject in request.query_params}
    for subject, names in only.items():
        if len(names) > MOST_WANTED:
            raise invalid(f"`{subject}` can be given at most {MOST_WANTED} times.", subject)
        if subject in NAMES and "" in names:
            raise invalid(f"`{subject}` is empty.", subject)
    return only


@get("/outages")
async def outages(request: AnyRequest, since: Text = None, until: Text = None) -> Response[bytes]:
    _refuse_unknown(request, "since", "until")
    start, end = _time(since, "since"), _time(until, "until")
    rows, whole = await gateway_of(request).history.ask_about(
        lambda database: database.outages(start, end), lambda gaps, _: gaps.in_records(start, end)
    )
    return json({"outages": rows} | caveat(whole))


def _time(text: str | None, name: str) -> float | None:
    try:
        return parse_time(text, time.time()) if text else None
    except ValueError as error:
        raise invalid(f"`{name}` is not a time: {error}.", name) from None


def _refuse_unknown(request: AnyRequest, *known: str) -> None:
    """A misspelt filter would give everyone's figures as those of one team."""
    if unknown := sorted(request.query_params.keys() - set(known)):
        raise invalid(f"`{unknown[0][:50]}` is no parameter here. There are: {', '.join(known)}.", unknown[0][:50])


router = Router("/admin", route_handlers=[record, unfinished, records, usage, outages], guards=[admin_key])
