"""Which models a plain server has not loaded, for the servers that load on demand and say so."""

from typing import Any

from gateway.engines.connection import Connection
from gateway.engines.faults import Fault

LLAMA_SWAP, LM_STUDIO = "llama-swap", "organization_owner"  # their `owned_by`

Card = dict[str, Any]  # a model's entry in /v1/models


class OnDemand:
    """A model whose state is unknown counts as loaded: only a loaded one is measured and held to a floor."""

    def __init__(self) -> None:
        self._seen_running: set[str] = set()  # llama-swap has run these under their own names, so they are no aliases

    async def unloaded(self, connection: Connection, cards: list[Card]) -> set[str]:
        states = {card["id"]: card["status"].get("value") for card in cards if isinstance(card.get("status"), dict)}
        if states:
            return {model for model, state in states.items() if state not in (None, "loaded", "ready")}
        owners = [card.get("owned_by") for card in cards]
        try:
            if LLAMA_SWAP in owners:
                return self._unloaded_in_llama_swap(cards, (await connection.json("/running"))["running"] or [])
            if LM_STUDIO in owners:
                models = (await connection.json("/api/v1/models"))["models"]
                return {model["key"] for model in models if not model["loaded_instances"]}
        except (Fault, KeyError, TypeError):
            pass  # older versions lack these pages, and a proxy may hide them
        return set()

    def _unloaded_in_llama_swap(self, cards: list[Card], running: list[dict[str, Any]]) -> set[str]:
        """An alias is never listed as running, and its card is its model's card under another id."""
        self._seen_running.update(entry["model"] for entry in running)
        ready = {entry["model"] for entry in running if entry["state"] == "ready"}
        by_id = {card["id"]: card for card in cards}
        ready_titles = [_title(by_id.get(model, {})) for model in ready]
        possible_aliases = {card["id"] for card in cards if _title(card) in ready_titles} - self._seen_running
        return by_id.keys() - ready - possible_aliases


def _title(card: Card) -> tuple[object, object]:
    return card.get("name"), card.get("description")
