"""koboldcpp. It drops the beginning of a prompt until the rest and the whole token limit fit its context."""

from dataclasses import replace
from typing import Any

from gateway.domain import Facts
from gateway.engines.fixed_context import FixedContextEngine, write_limit
from gateway.engines.openai import positive
from gateway.protocols.fields import Body

USUAL_LIMIT = 2048  # tokens; at least its default for a request with no limit, which no page tells
MOST_SLACK = 512  # tokens; enough for a system prompt that a template adds


def is_koboldcpp(props: dict[str, Any]) -> bool:
    """Its imitation of llama.cpp's page has a slot's fields at the top."""
    return "id_task" in props


class KoboldCpp(FixedContextEngine):
    counts_by_prefill = True

    async def survey(self) -> list[Facts]:
        listed, page = await super().survey(), await self.optional_page("/api/extra/true_max_context_length")
        self.context = positive(page.get("value"))
        return [replace(facts, context=self.context) for facts in listed]

    def tells_context(self, model: str) -> bool:
        return self.context is not None

    async def count_part(self, model: str, text: str, timeout: float) -> int | None:
        return positive((await self.connection.json("/api/extra/tokencount", {"prompt": text}, timeout)).get("value"))

    def reserved_for_answer(self, limit: int | None, context: int) -> int:
        return limit or max(USUAL_LIMIT, context // 2)

    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        """A little lower, since it cannot count its template for us, and a limit one token too high cuts the prompt."""
        write_limit(body, path, tokens - min(tokens // 4, MOST_SLACK))
