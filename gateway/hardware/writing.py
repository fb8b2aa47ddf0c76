"""Writes parts of routes.yaml. They are made as text, because their comments and layout are the point."""

import json
import re
from collections.abc import Sequence

from gateway.config.models import Gpu, Host
from gateway.hardware.cards import by_name, spans
from gateway.hardware.links import groups_of
from gateway.hardware.readings import Reading

PLAIN = re.compile(r"[A-Za-z](?:[\w./+:-]| (?=\w))*(?<!:)", re.ASCII)
NOT_TEXT = re.compile(r"null|true|false|yes|no|on|off|y|n", re.IGNORECASE)  # to this or another YAML reader


def scalar(text: str) -> str:
    """A value that reads back as itself. Unlike a key, it must not look like a variable."""
    return key(re.sub(r"\$(?=\{[A-Za-z_]\w*(:-[^}]*)?\})", "$$", text, flags=re.ASCII))


def key(text: str) -> str:
    """Text that reads back as itself, in a block or between braces."""
    if PLAIN.fullmatch(text) and ": " not in text and not NOT_TEXT.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=not text.isprintable())


def comment(text: str) -> str:
    """Servers and files supply some of the text, and a line break in it would end the comment."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def host_of_readings(readings: Sequence[Reading]) -> Host:
    numbered = {reading.index: reading for reading in readings}
    return Host(gpus={str(i): each.card(Gpu()) for i, each in numbered.items()}, nvlink=groups_of(numbered))


def hosts_block(name: str, host: Host) -> list[str]:
    cards = host.inventory
    lines = ["hosts:", f"  {key(name)}:", "    gpus:" if cards else "    gpus: {}"]
    if all(card == Gpu() for card in cards.values()):
        lines += [f"      {span}: {{}}  # name the card, such as V100-SXM2-32GB" for span in spans(list(cards))]
    else:
        lines += [f"      {index}: {_card(card)}" for index, card in cards.items()]
    meaning = "groups in which every pair has a direct link" if host.nvlink else "no two GPUs have a direct link"
    lines.append(f"    nvlink: {host.nvlink}  # {meaning}")
    if host.agent:
        lines.append(f"    agent: {scalar(host.agent)}")
    return lines


def _card(card: Gpu) -> str:
    """Leaves out what the name already tells."""
    known = by_name(card.name)
    fields = {field: scalar(text) for field, text in (("name", card.name), ("uuid", card.uuid)) if text}
    if card.memory_gib and abs(card.memory_gib - (known.memory_gib or 0)) > 0.05 * card.memory_gib:
        fields["memory_gib"] = f"{card.memory_gib:.3g}"
    if card.compute_capability and card.compute_capability != known.compute_capability:
        fields["compute_capability"] = str(card.compute_capability)
    return "{" + ", ".join(f"{field}: {value}" for field, value in fields.items()) + "}"
