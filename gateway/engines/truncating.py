"""An engine that cuts a long prompt instead of refusing it, and what `relay/window.py` asks of it to prevent that."""

from abc import ABC, abstractmethod

from gateway.domain import Api
from gateway.engines.openai import Engine
from gateway.protocols.fields import Body


class TruncatingEngine(Engine, ABC):
    truncates = True

    def tells_context(self, model: str) -> bool:
        """At least once the model is loaded. Not if its page for that is closed."""
        return True

    def reserved_for_answer(self, limit: int | None, context: int) -> int:
        """The tokens that it keeps free, by cutting the prompt, for an answer with this limit."""
        return 0

    @abstractmethod
    async def load(self, model: str, timeout: float) -> None:
        """Loads a model, which is the only way to learn its context."""

    @abstractmethod
    def context_seen(self, model: str) -> int | None:
        """After its last `load`."""

    @abstractmethod
    def context_granted(self, model: str, asked: int) -> int:
        """The context that a request gets if it asks for this one."""

    @abstractmethod
    def runs_with_another_context(self, model: str) -> bool:
        """Whether it is loaded with a context that our requests may not get. A `load` tells."""

    @abstractmethod
    def refuses_long_prompt(self, path: str) -> bool:
        """Whether it can be told, on this path, to refuse what does not fit."""

    @abstractmethod
    def reserves_for_images(self, model: str) -> bool:
        """Whether it cuts a prompt by a fixed allowance for each image, as in our estimate, whatever they take."""

    @abstractmethod
    def end_at_context(self, body: Body, path: str) -> bool:
        """Changes a request, in place, so that its answer ends at the context. False if it cannot be told to."""

    @abstractmethod
    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        """Changes a request, in place, so that its answer ends after so many tokens, if its reply would show that."""

    @abstractmethod
    async def count_by_reading(self, body: Body, api: Api, path: str, timeout: float) -> int | None:
        """Has a prompt read into the cache, and returns its tokens, or None if the engine cannot be asked.

        It needs a slot. A prompt that is too long is a Fault, and is not read.
        """
