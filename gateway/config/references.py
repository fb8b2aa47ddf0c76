"""Checks that span sections of routes.yaml.

They run on the plain data, whatever else is wrong with it, so that all mistakes are shown at once.
"""

from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import ValidationError

from gateway.config.addresses import host_of
from gateway.config.document import VARIABLE
from gateway.config.fields import gpu_indices
from gateway.config.mistakes import Mistake, Path, suggest
from gateway.config.models import Key, Terms
from gateway.config.templates import placeholders

Entries = dict[str, dict[str, Any]]

NEED_LANES = {"fallback", *Terms.model_fields} - {"priority", "media_urls"}


def check_references(data: dict[str, Any]) -> Iterator[Mistake]:
    hosts, lanes, routes, keys = (_entries(data.get(section)) for section in ("hosts", "lanes", "routes", "keys"))
    for name, host in hosts.items():
        for i, group in enumerate(_items(host.get("nvlink"))):
            yield from _unlisted_gpus(("hosts", name, "nvlink", i), group, name, host)
    for name, lane in lanes.items():
        yield from _check_placement(name, lane, hosts)
    for name, route in routes.items():
        yield from _check_kind(name, route)
        yield from _check_lanes(name, route, lanes)
        yield from _check_parts(name, route, routes)
        yield from _check_placeholders(name, route)
    yield from _check_cycles(routes)
    yield from _check_aliases(routes)
    yield from _check_keys(keys, {} if "other_models" in data else routes)  # a key may name a discovered model


def _entries(section: Any) -> Entries:
    if not isinstance(section, dict):
        return {}
    return {name: entry if isinstance(entry, dict) else {} for name, entry in section.items()}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _names(value: Any) -> Iterator[tuple[int, str]]:
    return ((i, item) for i, item in enumerate(_items(value)) if isinstance(item, str))


def _check_placement(name: str, lane: dict[str, Any], hosts: Entries) -> Iterator[Mistake]:
    host = lane.get("host")
    if isinstance(host, str) and hosts and host not in hosts:
        yield Mistake(("lanes", name, "host"), f"`{host}` is not under `hosts`; {suggest(host, hosts)}")
    with suppress(ValueError):
        machine = str(host or host_of(str(lane.get("url"))))
        yield from _unlisted_gpus(("lanes", name, "gpus"), lane.get("gpus"), machine, hosts.get(machine, {}))


def _unlisted_gpus(path: Path, gpus: Any, name: str, host: dict[str, Any]) -> Iterator[Mistake]:
    with suppress(ValueError):  # a malformed range is the models' to report
        known = {index for span in _entries(host.get("gpus")) for index in gpu_indices(span)}
        missing = set(gpu_indices(gpus or [])) - known
        if known and missing:
            yield Mistake(path, f"host `{name}` has no GPU {min(missing)}; its inventory is {', '.join(host['gpus'])}")


def _check_kind(name: str, route: dict[str, Any]) -> Iterator[Mistake]:
    kinds = [kind for kind in ("lanes", "dispatch", "steps") if route.get(kind)]
    if not kinds:
        yield Mistake(
            ("routes", name), "a route needs `lanes`, with at least one lane's name, or `dispatch` or `steps`"
        )
    elif len(kinds) > 1:
        yield Mistake(("routes", name, kinds[1]), f"this route already has `{kinds[0]}`; keep one of the two")
    elif kinds != ["lanes"]:
        for key in route.keys() & NEED_LANES:
            yield Mistake(("routes", name, key), f"a `{kinds[0]}` route has no lanes; set this on the routes it uses")
    if "reply" in route and "steps" not in kinds:
        yield Mistake(("routes", name, "reply"), "this needs `steps`; add them, or remove it")


def _parts(route: dict[str, Any]) -> Iterator[tuple[Path, str]]:
    """The routes that a route is made of, each with the place that names it."""
    dispatch = route["dispatch"] if isinstance(route.get("dispatch"), dict) else {}
    named: list[tuple[Path, Any]] = [(("dispatch", key), dispatch.get(key)) for key in ("ask", "default")]
    named += [(("dispatch", "choices", choice), choice) for choice in _entries(dispatch.get("choices"))]
    named += [(("steps", i, "route"), step.get("route")) for i, step in _steps(route)]
    return ((path, part) for path, part in named if isinstance(part, str))


def _steps(route: dict[str, Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    return ((i, step) for i, step in enumerate(_items(route.get("steps"))) if isinstance(step, dict))


def _check_parts(name: str, route: dict[str, Any], routes: Entries) -> Iterator[Mistake]:
    for path, part in _parts(route):
        if part not in routes:
            yield Mistake(("routes", name, *path), f"there is no route `{part}`; {suggest(part, routes)}")
        elif path == ("dispatch", "ask") and any(_parts(routes[part])):
            yield Mistake(("routes", name, *path), f"`{part}` is made of routes; ask a route that has `lanes`")


def _check_cycles(routes: Entries) -> Iterator[Mistake]:
    try:
        TopologicalSorter({name: [part for _, part in _parts(route)] for name, route in routes.items()}).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        path = next(path for path, part in _parts(routes[cycle[0]]) if part == cycle[1])
        yield Mistake(("routes", cycle[0], *path), f"these routes form a cycle: {' -> '.join(cycle)}; break it")


def _check_placeholders(name: str, route: dict[str, Any]) -> Iterator[Mistake]:
    known = {"input"}

    def unknown(path: Path, template: Any) -> Iterator[Mistake]:
        for word in placeholders(template) if isinstance(template, str) else ():
            if word not in known:
                fix = f"{suggest(word, known)} (for plain braces, write {{{{{word}}}}})"
                yield Mistake(("routes", name, *path), f"{{{word}}} is not `input` or an earlier step's name; {fix}")

    for i, step in _steps(route):
        yield from unknown(("steps", i, "prompt"), step.get("prompt"))
        if isinstance(word := step.get("name"), str):
            if word in known:
                yield Mistake(("routes", name, "steps", i, "name"), f"`{word}` is taken; choose another name")
            known.add(word)
    yield from unknown(("reply",), route.get("reply"))


def _check_lanes(name: str, route: dict[str, Any], lanes: Entries) -> Iterator[Mistake]:
    seen = set()
    for key in ("lanes", "fallback"):
        for i, lane in _names(route.get(key)):
            if lane in seen:
                yield Mistake(("routes", name, key, i), f"`{lane}` is listed twice in this route; keep one")
            elif lane not in lanes and not any(lane.startswith(f"{server}/") for server in _whole_servers(lanes)):
                yield Mistake(("routes", name, key, i), f"there is no lane `{lane}`; {suggest(lane, lanes)}")
            seen.add(lane)


def _whole_servers(lanes: Entries) -> Iterator[str]:
    """Lanes with no `model`, whose models a route may name as LANE/MODEL."""
    return (name for name, lane in lanes.items() if "model" not in lane)


def _check_aliases(routes: Entries) -> Iterator[Mistake]:
    owners = {name: name for name in routes}
    for name, route in routes.items():
        for i, alias in _names(route.get("aliases")):
            if owners.setdefault(alias, name) != name:
                yield Mistake(
                    ("routes", name, "aliases", i), f"`{alias}` already names route `{owners[alias]}`; rename it"
                )


def _check_keys(keys: Entries, routes: Entries) -> Iterator[Mistake]:
    owners: dict[bytes, str] = {}
    for name, key in keys.items():
        for i, route in _names(key.get("routes")):
            if routes and route not in routes and not VARIABLE.fullmatch(route):  # offline, it may be unset
                yield Mistake(("keys", name, "routes", i), f"there is no route `{route}`; {suggest(route, routes)}")
        for setting in ("key", "second_key"):  # a key's own two may be alike, as they are at the end of a rotation
            with suppress(ValidationError):
                owner = owners.setdefault(Key.model_validate({"key": key.get(setting)}).digest, name)
                if owner != name:
                    yield Mistake(("keys", name, setting), f"`{owner}` has the same secret; give each key its own")
