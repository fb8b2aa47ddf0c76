"""LM Studio. It lists every model that it has downloaded, and loads one when it is asked for.

It may take the middle out of a long prompt. Over HTTP, that cannot be turned off, and there is no tokenizer to ask.
"""

from dataclasses import replace
from typing import Any

from gateway.domain import GENERATING, Api, Facts, Feature
from gateway.engines.connection import Connection
from gateway.engines.fixed_context import FixedContextEngine, write_limit
from gateway.engines.openai import positive
from gateway.protocols.fields import Body


class LmStudio(FixedContextEngine):
    counts_by_prefill = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._models: dict[str, Facts] = {}  # as last surveyed, for those that it describes

    async def survey(self) -> list[Facts]:
        listed = await super().survey()
        try:
            by_name = await self._descriptions()
        except (KeyError, TypeError):
            by_name = {}  # a proxy may hide the pages
        self._models = {each.model: _described(each, by_name[each.model]) for each in listed if each.model in by_name}
        return [self._models.get(facts.model, facts) for facts in listed]

    async def _descriptions(self) -> dict[str, dict[str, Any]]:
        if (models := (await self.optional_page("/api/v1/models")).get("models")) is None:  # before version 0.4
            return {card["id"]: _in_new_form(card) for card in (await self.optional_page("/api/v0/models"))["data"]}
        by_name = {model["key"]: model for model in models}
        return by_name | {instance["id"]: model for model in models for instance in model["loaded_instances"]}

    def tells_context(self, model: str) -> bool:
        facts = self._models.get(model)
        return bool(facts and (facts.context or not facts.loaded))

    def context_seen(self, model: str) -> int | None:
        return self._models[model].context if model in self._models else None

    async def load(self, model: str, timeout: float) -> None:
        """By a request, since a model from its /load is never evicted to make room for another."""
        if model in self._models and Api.CHAT in self._models[model].lacks:
            await self.connection.json(f"/v1/{Api.EMBEDDINGS}", {"model": model, "input": "Hello"}, timeout)
        else:
            hello = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
            await self.connection.json(f"/v1/{Api.CHAT}", hello, timeout)

    async def count_part(self, model: str, text: str, timeout: float) -> int | None:
        body = {"model": model, "prompt": text, "max_tokens": 1}
        reply = await self.connection.json(f"/v1/{Api.COMPLETIONS}", body, timeout)
        return positive((reply.get("usage") or {}).get("prompt_tokens"))

    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        write_limit(body, path, tokens)


def _in_new_form(card: dict[str, Any]) -> dict[str, Any]:
    instance = {"id": card["id"], "config": {"context_length": card.get("loaded_context_length")}}
    kind = "embedding" if card.get("type") == "embeddings" else "llm"
    return {"type": kind, "loaded_instances": [instance] if card["state"] == "loaded" else []}


def _described(facts: Facts, model: dict[str, Any]) -> Facts:
    """`max_context_length` is only what the model was trained for. The context is chosen at each load."""
    facts = replace(facts, loaded=False, lacks=_lacks(model), size=positive(model.get("size_bytes")))
    if not (instances := model["loaded_instances"]):
        return facts
    instance = next((each for each in instances if each["id"] == facts.model), instances[0])
    config = instance.get("config") or {}
    context, slots = positive(config.get("context_length")), positive(config.get("parallel"))
    pool = context if slots and slots > 1 else None  # by default, its slots share one context
    return replace(facts, loaded=True, slots=slots or facts.slots, context=context, context_pool=pool)


def _lacks(model: dict[str, Any]) -> frozenset[Api | Feature]:
    if model.get("type") == "embedding":
        return frozenset(GENERATING)
    is_blind = (model.get("capabilities") or {}).get("vision") is False
    return frozenset({Feature.IMAGES} if is_blind else ())
