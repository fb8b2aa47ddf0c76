"""ik_llama.cpp, a fork that calls itself llama.cpp.

By default it cuts a long prompt, writes on past its context by forgetting the prompt, and says `stop` at any limit.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from gateway.domain import Api, Facts
from gateway.engines.connection import Connection, Mender
from gateway.engines.fixed_context import FixedContextEngine, write_limit
from gateway.engines.llamacpp import LlamaCpp
from gateway.engines.openai import positive
from gateway.protocols.fields import Body


class Ending(NamedTuple):
    """How an API says why an answer ended."""

    natural: re.Pattern[bytes]
    cut: bytes


# Inside a string the quotation marks would be escaped, so an answer's text cannot match these.
OF_CHOICES = Ending(re.compile(rb'"finish_reason":\s*"(?:stop|tool_calls)"'), b'"finish_reason":"length"')
OF_MESSAGES = Ending(re.compile(rb'"stop_reason":\s*"(?:end_turn|tool_use)"'), b'"stop_reason":"max_tokens"')
PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens":\s*(\d+)\s*[,}]')
WRITTEN_TOKENS = re.compile(rb'"(?:completion|output)_tokens":\s*(\d+)\s*[,}]')
ENDINGS = {f"/v1/{Api.CHAT}": OF_CHOICES, f"/v1/{Api.COMPLETIONS}": OF_CHOICES, f"/v1/{Api.MESSAGES}": OF_MESSAGES}


def is_ik_llama(props: dict[str, Any]) -> bool:
    """llama.cpp dropped this field in 2024, when it still cut prompts as the fork does."""
    return "system_prompt" in props


class IkLlama(LlamaCpp, FixedContextEngine):
    limit_must_fit = True
    slices = False
    may_continue = False  # its parser takes the rest for a new message, so it drops a space or adds think tags

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._own_limit: int | None = None  # its -n

    def attach(self, connection: Connection) -> None:
        super().attach(connection)
        connection.mender_for = self.mender_for

    async def survey(self) -> list[Facts]:
        models = [replace(facts, context_pool=None) for facts in await super().survey()]  # each slot has its own share
        self.context = models[0].context if models else None
        return models

    def _facts(self, card: dict[str, Any], props: dict[str, Any], loaded: bool) -> Facts:
        self.take_props(props)
        return super()._facts(card, props, loaded)

    def take_props(self, props: dict[str, Any]) -> None:
        super().take_props(props)
        self._own_limit = positive((props.get("default_generation_settings") or {}).get("n_predict"))

    def set_limit(self, body: Body, path: str, tokens: int) -> None:
        if path in ENDINGS:
            write_limit(body, path, tokens)

    def survives_repeats(self, model: str) -> bool:
        return True  # it always reads a prompt's last token again

    def keeps_groups_apart(self, api: Api) -> bool:
        return False  # it takes `cache_prompt`, but is not known to keep what it reads with that off, as llama.cpp does

    def mender_for(self, path: str, body: bytes) -> Mender | None:
        if path not in ENDINGS:
            return None
        asked = msgspec.json.decode(body, type=_Limits)
        limit = positive(asked.n_predict) or positive(asked.max_tokens) or positive(asked.max_completion_tokens)
        return _TrueFinish(ENDINGS[path], min(filter(None, (limit, self._own_limit)), default=None), self.context).mend


class _Limits(msgspec.Struct):
    n_predict: Any = None
    max_tokens: Any = None
    max_completion_tokens: Any = None


class _TrueFinish:
    """Holds a reply back from the line with its finish reason until its usage shows whether it met a limit."""

    def __init__(self, ending: Ending, limit: int | None, context: int | None) -> None:
        self._ending, self._limit, self._context = ending, limit, context
        self._held = b""

    def mend(self, chunk: bytes) -> bytes:
        data = self._held + chunk
        end = data.rfind(b"\n") + 1 if chunk else len(data)  # of the whole lines
        ready, self._held = data[:end], data[end:]
        if not (finish := self._ending.natural.search(ready)):
            return ready
        start = ready.rfind(b"\n", 0, finish.start()) + 1
        if written := WRITTEN_TOKENS.findall(ready, start):
            prompt = PROMPT_TOKENS.findall(ready, start) or [0]
            is_cut = self._met_a_limit(int(prompt[-1]), int(written[-1]))
            return self._ending.natural.sub(self._ending.cut, ready) if is_cut else ready
        if not chunk or b"data: [DONE]" in ready[start:]:
            return ready  # no usage came
        self._held = data[start:]
        return ready[:start]

    def _met_a_limit(self, prompt: int, written: int) -> bool:
        at_limit = self._limit is not None and written >= self._limit
        return at_limit or (self._context is not None and prompt + written >= self._context)
