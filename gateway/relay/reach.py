"""Keeps a client with a key from reaching past the gateway through the fields of its request."""

from typing import Any

from gateway.config.models import CLIENTS_OWN_FIELDS, LIMIT_FIELDS
from gateway.domain import Refusal, invalid
from gateway.protocols.fields import EXTRA_PARAMS, Body, field
from gateway.protocols.ollama.native import OllamaForm
from gateway.protocols.request import Request
from gateway.protocols.text import Text
from gateway.relay.offload import off_loop_if_large

# The fields that only a route may set, by what they would let a client do.
POWERS = {
    "sets the engine's own priority (use x-pacelane-priority)": ("priority",),
    "chooses the engine's slots or worker": (
        "id_slot", "slot_id", "n_cmpl", "data_parallel_rank", "routed_dp_rank", "disagg_prefill_dp_rank",
        "disagg_local_prefill",
    ),
    "chooses other weights than the route's": ("lora", "lora_path", "draft_model"),
    "has the engine contact another server": (
        "kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port", "bootstrap_room",
    ),
    "can name another client's request or session": ("rid", "session_params"),
    "has the engine run code": ("custom_logit_processor", "logits_processors"),
}  # fmt: skip
RESERVED = {name: power for power, names in POWERS.items() for name in names}
# Engines' defaults, which some clients always send. Null and empty values ask for nothing either.
NEUTRAL = {"priority": 0, "id_slot": -1, "slot_id": -1, "n_cmpl": 1, "disagg_local_prefill": False}
# The gateway admits a request by these, so the engine must not find another value for one.
ADMITTED_BY = frozenset({*CLIENTS_OWN_FIELDS, *LIMIT_FIELDS})
# An engine may read another of these than the gateway does, if a request has several.
PROMPT_FIELDS = frozenset({"messages", "input", "content", "documents", "texts", "previous_input_messages"})


def keep_from_engine(request: Request) -> None:
    """Raises a Refusal if the request sets a reserved field. One that asks for nothing is removed, in place."""
    _screen(request.body)
    if EXTRA_PARAMS in request.body and isinstance(extra := field(request.body, EXTRA_PARAMS), dict):
        if replaced := extra.keys() & CLIENTS_OWN_FIELDS:
            name = min(replaced)
            raise invalid(f"Give `{name}` in the body itself, not in `{EXTRA_PARAMS}`.", f"{EXTRA_PARAMS}.{name}")
        if _screen(extra, f"{EXTRA_PARAMS}."):
            request.body[EXTRA_PARAMS] = extra
    if isinstance(request.native, OllamaForm):
        _screen(request.native.fields)
        _screen(request.native.options, "options.")


def _screen(fields: Body, path: str = "") -> bool:
    """Does the same for one object, and returns whether it removed any field.

    Ollama reads names in any case, and the last of two wins, so `Model` would replace the lane's model.
    """
    names = "".join(fields)
    if names == names.casefold() and RESERVED.keys().isdisjoint(fields):
        return False
    size = len(fields)
    for name in list(fields):
        if (folded := name.casefold()) in RESERVED:
            if not _is_neutral(folded, field(fields, name)):
                raise _reserved(folded, path)
            del fields[name]  # or it would stand in the way of the route's `defaults`
        elif folded != name and folded in ADMITTED_BY:
            raise invalid(f"Write `{path}{folded}` in lower case.", path + folded)
    return len(fields) < size


def _is_neutral(name: str, value: Any) -> bool:
    return value in (None, [], {}) or value == NEUTRAL.get(name)


def _reserved(name: str, path: str) -> Refusal:
    remedy = "Leave it out; only a route's `defaults` or `overrides` may set it."
    return invalid(f"`{path}{name}` {RESERVED[name]}. {remedy}", path + name)


async def has_media_urls(request: Request) -> bool:
    """Whether an engine would have to fetch some of the request's media, or open it as a file."""
    if request.text.has_links or len(names := request.body.keys() & PROMPT_FIELDS) < 2:
        return request.text.has_links
    text, size = Text(batch=request.text.batch), sum(len(request.body[name]) for name in names)
    await off_loop_if_large(size, lambda: text.add([field(request.body, name) for name in names]))
    return text.has_links
