"""An engine that may cut a long prompt, and whose context is set when it starts. No request can change either."""

from gateway.domain import Api
from gateway.engines.truncating import TruncatingEngine
from gateway.protocols.fields import Body


class FixedContextEngine(TruncatingEngine):
    async def load(self, model: str, timeout: float) -> None:
        """Its model is always loaded."""

    def context_seen(self, model: str) -> int | None:
        return None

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
        return None  # its tokenizer has been asked before admission
