"""An engine that may cut a long prompt, and whose context is set when a model loads. No request can change either."""

from typing import Any

from gateway.domain import Api
from gateway.engines.openai import positive
from gateway.engines.truncating import TruncatingEngine
from gateway.protocols.fields import Body


def write_limit(body: Body, path: str, tokens: int) -> None:
    name = "max_output_tokens" if path == f"/v1/{Api.RESPONSES}" else "max_tokens"
    body |= {each: tokens for each in ("n_predict", "max_completion_tokens") if each in body} | {name: tokens}


class FixedContextEngine(TruncatingEngine):
    context: int | None = None  # of its one model, as last told

    def take_props(self, props: dict[str, Any]) -> None:
        """Learns from a /props page, as llama.cpp has it."""
        self.context = positive((props.get("default_generation_settings") or {}).get("n_ctx"))

    async def load(self, model: str, timeout: float) -> None:
        """Its model is always loaded."""

    def context_seen(self, model: str) -> int | None:
        return self.context

    def context_granted(self, model: str, asked: int) -> int:
        return asked

    def runs_with_another_context(self, model: str) -> bool:
        return False

    def refuses_long_prompt(self, path: str) -> bool:
        return False

    def reserves_for_images(self, model: str) -> bool:
        return False

    def end_at_context(self, body: Body, path: str) -> bool:
        return False

    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        """None is needed where the engine ends an answer at its context."""

    async def count_by_reading(self, body: Body, api: Api, path: str, timeout: float) -> int | None:
        return None  # it would count what is left of a prompt that it has cut

    async def count_part(self, model: str, text: str, timeout: float) -> int | None:
        """The tokens of a text that is sure to fit. Unlike `count_text`, it may need a slot."""
        return await self.count_text(model, text)
