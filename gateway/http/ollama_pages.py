"""The pages of Ollama's own API that describe models. Each route is a model."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

from litestar import Router, get, post, route
from msgspec import Struct

from gateway.core.fleet.inventory import Fleet
from gateway.core.fleet.lane import Lane
from gateway.domain import Api, Feature, Refusal
from gateway.http.gateway import Gateway
from gateway.http.guards import AnyRequest, any_key, gateway_of
from gateway.http.ollama_client import route_name
from gateway.http.pages import allowed_names, context_of, listed_names, no_such_model
from gateway.protocols.fields import read
from gateway.protocols.ollama.casing import in_usual_case
from gateway.protocols.ollama.native import ENGINE
from gateway.protocols.ollama.replies import timestamp

API_VERSION = "0.13.4"  # clients go by it to know what they may send; Codex wants this one for /v1/responses
KEEP_ALIVE = 300  # seconds; Ollama's default, given as each loaded model's expiry since the real one is not known
CAPABILITIES: dict[str, Api | Feature] = {"completion": Api.CHAT, "tools": Feature.TOOLS, "vision": Feature.IMAGES}
MANAGING = ["/pull", "/push", "/create", "/copy", "/delete", "/blobs/{digest:str}"]

Json = dict[str, Any]


class Show(Struct):
    model: str = ""
    name: str = ""  # the older spelling


@get("/version")
async def version() -> Json:
    """It needs no key: it is the same on every gateway, and clients ask it to see whether a server is there."""
    return {"version": API_VERSION}


@get("/tags")
async def tags(request: AnyRequest) -> Json:
    return {"models": [_entry(gateway_of(request), name) for name in listed_names(request)]}


@get("/ps")
async def running(request: AnyRequest) -> Json:
    gateway, models = gateway_of(request), []
    fleet = gateway.driver.fleet
    for name in listed_names(request):
        if loaded := [lane.facts for lane in _lanes(fleet, name) if lane.facts and lane.facts.loaded]:
            entry = _entry(gateway, name)
            in_vram = entry["size"] if loaded[0].size_vram is None else min(loaded[0].size_vram, entry["size"])
            entry |= {"size_vram": in_vram, "expires_at": timestamp(time.time() + KEEP_ALIVE)}
            models.append(entry | {"context_length": context_of(fleet, fleet.names[name]) or 0})
    return {"models": models}


@post("/show", status_code=200, request_max_body_size=2**16)
async def show(request: AnyRequest) -> Json:
    data = read(in_usual_case(await request.body()), Show)
    gateway, names = gateway_of(request), allowed_names(request)
    fleet, name = gateway.driver.fleet, route_name(data.model or data.name, names)
    if name not in names:
        raise no_such_model(name)
    lanes, entry = _lanes(fleet, name), _entry(gateway, name)
    known = [lane.facts for lane in lanes if lane.facts]
    info: Json = {"general.architecture": "pacelane"}
    if context := context_of(fleet, fleet.names[name]):
        info["pacelane.context_length"] = context
    if width := next((facts.width for facts in known if facts.width), None):
        info["pacelane.embedding_length"] = width
    template = next((facts.template for facts in known if facts.template), "")
    able = _capabilities(lanes, own=fleet.routes[fleet.names[name]].all_lanes)
    return {"details": entry["details"], "model_info": info, "capabilities": able, "template": template}


def _capabilities(lanes: list[Lane], own: Sequence[Lane]) -> list[str]:
    """`lanes` include those of a route's steps, which serve only chat."""
    able = [word for word, need in CAPABILITIES.items() if any(need not in lane.limits.lacks for lane in lanes)]
    if "completion" not in able:
        return ["embedding"]
    fill_in = [lane for lane in own if lane.server.engine.name == ENGINE]  # no other lane is sent a `suffix`
    for word, among in (("thinking", lanes), ("audio", lanes), ("insert", fill_in), ("embedding", own)):
        if any(lane.facts and word in lane.facts.abilities for lane in among):
            able.append(word)
    return able


@route(MANAGING, http_method=["POST", "DELETE"], status_code=200)
async def manage() -> None:
    raise Refusal(403, "not_managed", "Pacelane does not manage models. Do that on the lane's own server.")


def _lanes(fleet: Fleet, name: str) -> list[Lane]:
    found = fleet.routes[fleet.names[name]]
    return [*found.all_lanes, *(lane for part in found.settings.parts(asked=False) for lane in _lanes(fleet, part))]


def _entry(gateway: Gateway, name: str) -> Json:
    first = next(iter(_lanes(gateway.driver.fleet, name)), None)
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(gateway.started_at),
        "size": (first and first.facts and first.facts.size) or 0,
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "details": {
            "format": "",
            "family": "pacelane",
            "families": ["pacelane"],
            "parameter_size": "",
            "quantization_level": (first and first.quantization) or "",
        },
    }


_with_key = Router("/", route_handlers=[tags, running, show, manage], guards=[any_key])
router = Router("/api", route_handlers=[version, _with_key])
