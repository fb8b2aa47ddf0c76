"""What is wrong with how lanes sit on their hardware, each with its reason and its fix.

A warning costs speed or is likely a mistake. The other findings are notes on set-ups that may well be meant.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from gateway.config import models
from gateway.config.models import Config
from gateway.domain import Facts
from gateway.hardware import naming, weights
from gateway.hardware.cards import Card, describe, named
from gateway.hardware.placement import place

GIB = 2**30
MOST_NAMED = 3  # other lanes in one message

Cards = Mapping[int, Card]


class Seen(NamedTuple):
    name: str
    settings: models.Lane  # one object for all the lanes found on a server with several models
    engine: str | None
    facts: Facts | None
    speed: float | None  # one stream alone, measured or declared
    floors: dict[str, float]  # by the name of each route that lists it
    called_directly: bool | None = None  # None if its engine does not tell


class Finding(NamedTuple):
    code: str
    lane: str  # or whatever else it is about
    message: str
    warning: bool


def find(
    config: Config,
    lanes: Sequence[Seen],
    cards: Mapping[str, Mapping[int, models.Gpu]] | None = None,
    resolved: Mapping[str, naming.Resolved] | None = None,
) -> list[Finding]:
    """Warnings come first. `cards` is what agents report, by host, and wins over the file's inventory."""
    names = {id(settings): name for name, settings in config.lanes.items()}
    hosts: dict[str, dict[int, list[Seen]]] = defaultdict(lambda: defaultdict(list))
    for lane in lanes:
        hosts[lane.settings.machine][id(lane.settings)].append(lane)
    findings = list(_shared_names(config, resolved or {}))
    for host, groups in hosts.items():
        listed = config.hosts[host].inventory if host in config.hosts else {}
        known = {index: describe(gpu) for index, gpu in {**listed, **(cards or {}).get(host, {})}.items()}
        # What is true of an entry in the file is said once, however many models its server has.
        entries = {
            group[0].name if len(group) == 1 else names.get(key, group[0].name): group[0].settings
            for key, group in groups.items()
        }
        here = [lane for group in groups.values() for lane in group]
        findings += _spans_boards(entries, config)
        findings += _placement_unknown(host, entries, known)
        findings += _shared_gpu(entries)
        findings += _vram_overcommitted(here, known)
        for lane in here:
            findings += _kernel_unsupported(lane, known)
            findings += _outside_work(lane)
            findings += (*_below_floor(lane), *_experts(lane), *_on_cpu(lane), *_shared_context(lane))
    return sorted(findings, key=lambda finding: not finding.warning)


def _shared_names(config: Config, resolved: Mapping[str, naming.Resolved]) -> Iterator[Finding]:
    for name, lane in config.lanes.items():
        found = resolved.get(lane.host_name)
        if message := naming.several_addresses(lane, found):
            yield Finding("several_addresses", name, message, True)
        elif message := naming.cluster_service(lane, found):
            yield Finding("cluster_service", name, message, False)


def _spans_boards(entries: Mapping[str, models.Lane], config: Config) -> Iterator[Finding]:
    for name, lane in entries.items():
        if lane.gpus and place(lane, config).spans_boards:
            boards = [board for board in config.hosts[lane.machine].nvlink if set(board) & set(lane.gpus)]
            message = (
                f"its {named(lane.gpus)} are not all in one NVLink group, so traffic between them crosses PCIe, which "
                f"slows a tensor split most; keep the model within one group, such as {named(max(boards, key=len))}"
            )
            yield Finding("spans_boards", name, message, True)


def _placement_unknown(host: str, entries: Mapping[str, models.Lane], cards: Cards) -> Iterator[Finding]:
    servers = {lane.url for lane in entries.values()}
    for name, lane in entries.items():
        if lane.gpus is not None:
            continue
        fix = "list the cards that it uses, such as `gpus: [0]`, or write `gpus: []` for a CPU lane"
        if len(entries) > 1:
            reason = f"it has no `gpus`, so it is taken to slow down every other lane on {host}, and waits for them"
            yield Finding("placement_unknown", name, f"{reason}; {fix}", len(servers) > 1)
        elif len(cards) > 1:
            reason = f"it has no `gpus`, so the fault of one of the {len(cards)} GPUs on {host} cannot take it out"
            yield Finding("placement_unknown", name, f"{reason}; {fix}", False)


def _shared_gpu(entries: Mapping[str, models.Lane]) -> Iterator[Finding]:
    users: dict[int, list[str]] = defaultdict(list)
    for name, lane in entries.items():
        for index in lane.gpus or ():
            users[index].append(name)
    for name, lane in entries.items():
        shared: dict[str, list[int]] = defaultdict(list)
        for index in lane.gpus or ():
            others = (
                other
                for other in users[index]
                if other != name and not (lane.exclusive and lane.exclusive == entries[other].exclusive)
            )
            for other in islice(others, MOST_NAMED + 1):
                shared[other].append(index)
        if shared:
            gpus = named(frozenset().union(*shared.values()))
            message = (
                f"it shares {gpus} with {_some(list(shared))}, and busy lanes take turns on a card, so each is slower "
                "and admits fewer streams; if that is not meant, move one, or give them the same `exclusive` name"
            )
            yield Finding("shared_gpu", name, message, False)


def _vram_overcommitted(lanes: Sequence[Seen], cards: Cards) -> Iterator[Finding]:
    """Memory on other cards is no help to a model, so each group of GPUs is summed by itself."""
    needs = [(lane, need) for lane in lanes if (need := _vram_need(lane))]
    fix = "use a smaller quantization, give it more GPUs, or offload a mixture's experts"
    resident: dict[tuple[str, str], tuple[Seen, float]] = {}
    for lane, need in needs:
        gpus = frozenset(lane.settings.gpus or cards)
        if need > (room := _vram(gpus, cards)):
            reason = f"its weights take {_size(lane, need)}, and {named(gpus)} can hold {room / GIB:.1f} GiB"
            yield Finding("vram_overcommitted", lane.name, f"{reason} before any KV cache; {fix}", True)
        elif lane.settings.gpus and (lane.facts is None or lane.facts.loaded):
            # A server with several models may swap them, so unless they are seen loaded only its largest counts.
            key = (lane.settings.url, lane.facts.model if lane.facts else "")
            resident[key] = max(resident.get(key, (lane, 0)), (lane, need), key=lambda pair: pair[1])
    users: dict[frozenset[int], list[tuple[str, float]]] = defaultdict(list)
    for lane, need in resident.values():
        users[frozenset(lane.settings.gpus or ())].append((lane.name, need))
    told: set[str] = set()
    for gpus in _groups(list(users)):
        inside = [user for own, group in users.items() if own <= gpus for user in group]
        total, room = sum(need for _, need in inside), _vram(gpus, cards)
        if total > room and (fresh := [name for name, _ in inside if name not in told]):
            told.update(fresh)
            message = (
                f"the weights of {_some([name for name, _ in inside])} take at least {total / GIB:.1f} GiB together, "
                f"and {named(gpus)} can hold {room / GIB:.1f} GiB; move one to other GPUs or use smaller "
                "quantizations (`exclusive` frees no memory)"
            )
            yield from (Finding("vram_overcommitted", name, message, True) for name in fresh)


def _groups(placements: list[frozenset[int]]) -> list[frozenset[int]]:
    """Each lane's GPUs, and each chain of them that overlap, smallest first."""
    chains: list[frozenset[int]] = []
    for gpus in placements:
        joined = gpus.union(*(chain for chain in chains if chain & gpus))
        chains = [joined, *(chain for chain in chains if not chain & gpus)]
    return sorted({*placements, *chains}, key=lambda gpus: (len(gpus), sorted(gpus)))


def _vram(gpus: frozenset[int], cards: Cards) -> float:
    """Bytes; without limit if any card's size is unknown."""
    sizes = [cards.get(index, Card()).memory_gib or float("inf") for index in gpus]
    return sum(sizes) * GIB if sizes else float("inf")


def _vram_need(lane: Seen) -> float | None:
    settings, facts = lane.settings, lane.facts
    if settings.gpus == [] or (settings.experts and settings.experts.offloaded):
        return None
    if facts and facts.size:
        return facts.size if facts.size_vram is None else facts.size_vram
    return weights.least_bytes(_model(lane), _quantization(lane))


def _size(lane: Seen, need: float) -> str:
    size = f"{need / GIB:.1f} GiB"
    return size if lane.facts and lane.facts.size else f"at least {size}, going by its name and quantization"


def _kernel_unsupported(lane: Seen, cards: Cards) -> Iterator[Finding]:
    if lane.engine != "vllm" or not (kernel := weights.kernel(f"{_quantization(lane)} {_model(lane)}")):
        return
    (name, least), gpus = kernel, lane.settings.gpus
    old = {
        index: capability
        for index in (cards if gpus is None else gpus)
        if (capability := cards.get(index, Card()).compute_capability) and capability < least
    }
    if old and (gpus is not None or len(old) == len(cards)):
        message = (
            f"stock vLLM's {name} kernels need compute capability {least}, and it runs on {named(list(old))} with "
            f"{min(old.values())}; unless this is a fork built for such cards, serve a GGUF with llama.cpp or Ollama"
        )
        yield Finding("kernel_unsupported", lane.name, message, True)


def _outside_work(lane: Seen) -> Iterator[Finding]:
    if lane.called_directly:
        message = (
            "its engine is running requests that did not come through the gateway, which can break floors and are in "
            "nobody's usage; point their clients at the gateway, and let only the gateway reach the engine"
        )
        yield Finding("outside_work", lane.name, message, True)


def _below_floor(lane: Seen) -> Iterator[Finding]:
    speed = lane.speed
    if speed and (missed := [f"`{route}` ({floor:g})" for route, floor in lane.floors.items() if floor > speed]):
        message = (
            f"one stream alone gets {speed:.4g} tok/s, under the floor of {_some(missed)}, so it serves there only "
            "when no lane can keep the floor; "
        )
        if lane.called_directly is None:
            message += "a likely cause is clients that call its engine directly, unseen; if none does, "
        message += "lower the floor, give it a route of its own, or run a faster model"
        yield Finding("below_floor", lane.name, message, True)


def _experts(lane: Seen) -> Iterator[Finding]:
    given, model = lane.settings.experts or models.Experts(), _model(lane)
    detected = lane.facts.experts if lane.facts else None
    counts = (given.total, given.active) if given.total else detected
    if lane.engine == "ollama" and not counts and not lane.facts:
        return  # Ollama tells, once it is asked
    sparse_by_name = lane.engine != "ollama" and weights.looks_sparse(model)  # Ollama would have given the counts
    sparse = counts[0] != counts[1] if counts else sparse_by_name
    if given.offloaded and not sparse:
        message = (
            "it is marked `offloaded`, but nothing shows its model to be a mixture of experts, and a dense model reads "
            "all of its offloaded weights from RAM for every token; keep it on the GPU with a smaller quantization, "
            "or if it is a mixture, give `total` and `active`"
        )
        yield Finding("dense_offloaded", lane.name, message, True)
    elif not counts and (sparse or given.max_touched):
        known = weights.known_experts(model)
        fix = "add `experts: {total: N, active: N}` from its config.json or GGUF header"
        if known:
            fix = f"going by its name, add `experts: {{total: {known[0]}, active: {known[1]}}}`"
        reason = "it looks like a mixture of experts, but without their counts a batch that loses is not avoided"
        yield Finding("experts_unknown", lane.name, f"{reason}; {fix}", True)


def _on_cpu(lane: Seen) -> Iterator[Finding]:
    facts, settings = lane.facts, lane.settings
    if not facts or not facts.size or facts.size_vram is None or settings.gpus == []:
        return
    if facts.size_vram == 0:
        message = (
            "Ollama runs this model on the CPU alone; if that is meant, write `gpus: []`, "
            "and if not, see in Ollama's log why it uses no GPU"
        )
        yield Finding("on_cpu", lane.name, message, True)
    elif (share := 1 - facts.size_vram / facts.size) >= 0.01 and not (settings.experts and settings.experts.offloaded):
        message = (
            f"Ollama has put {share:.0%} of this model's {facts.size / GIB:.1f} GiB on the CPU, which slows every "
            "token; shorten its context, lower OLLAMA_NUM_PARALLEL, unload other models, or use a smaller quantization"
        )
        yield Finding("on_cpu", lane.name, message, True)


def _shared_context(lane: Seen) -> Iterator[Finding]:
    settings, facts = lane.settings, lane.facts or Facts("")
    slots, context = settings.slots or facts.slots, settings.context or facts.context
    pool = settings.context_pool or facts.context_pool
    if lane.engine == "vllm" or slots == 1 or not (pool and context and pool <= context):
        return
    needed = slots * context
    flags, declare = f"with `-np {slots} -c {needed}` and without `--kv-unified`", f"write `context_pool: {needed}`"
    if slots == 4 and not settings.context_pool:  # four with a context each look just like the automatic four
        fix = f"if llama.cpp already has `-np 4` and no `--kv-unified`, just {declare}; if not, also start it {flags}"
    else:
        fix = f"to give each its own, start llama.cpp {flags}, and {declare}"
    message = (
        f"its {slots} slots are taken to share one context of {pool} tokens, so long requests wait for each other; "
        f"{fix}"
    )
    yield Finding("shared_context", lane.name, message, False)


def _model(lane: Seen) -> str:
    return lane.settings.model or (lane.facts.model if lane.facts else lane.name)


def _quantization(lane: Seen) -> str:
    return lane.settings.quantization or (lane.facts and lane.facts.quantization) or ""


def _some(names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    *first, last = [*names[:MOST_NAMED], "others"] if len(names) > MOST_NAMED else names
    return f"{', '.join(first)} and {last}"
