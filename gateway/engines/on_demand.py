"""Which models a plain server has not loaded, for the servers that load on demand and say so."""

from typing import Any

from gateway.engines.connection import Connection
from gateway.engines.faults import Fault

LLAMA_SWAP, LM_STUDIO = "llama-swap", "organization_owner"  # their `owned_by`


async def unloaded_models(connection: Connection, cards: list[dict[str, Any]]) -> set[str]:
    """A model of which nothing is said counts as loaded: only a loaded one is measured and held to a floor."""
    states = {card["id"]: card["status"].get("value") for card in cards if isinstance(card.get("status"), dict)}
    if states:
        return {model for model, state in states.items() if state not in (None, "loaded", "ready")}
    owners = [card.get("owned_by") for card in cards]
    try:
        if LLAMA_SWAP in owners:
            running = (await connection.json("/running"))["running"] or ()
            return {card["id"] for card in cards} - {each["model"] for each in running if each["state"] == "ready"}
        if LM_STUDIO in owners:
            models = (await connection.json("/api/v1/models"))["models"]
            return {model["key"] for model in models if not model["loaded_instances"]}
    except (Fault, KeyError, TypeError):
        pass  # older versions lack these pages, and a proxy may hide them
    return set()
