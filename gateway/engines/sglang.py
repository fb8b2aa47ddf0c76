"""SGLang. Its /health may generate a token and its /server_info waits for the scheduler, so neither is polled."""

from collections.abc import Mapping
from typing import Any

import msgspec

from gateway.domain import GENERATING, Api, Facts, Kind
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault
from gateway.engines.fixed_context import FixedContextEngine
from gateway.engines.openai import context_of, positive, release_of
from gateway.engines.vllm import (
    NEVER_CONTINUES,
    ask_continuous_usage,
    count_at_tokenize,
    last_reasoning,
    respell_sampling,
)
from gateway.hardware.launches import Launch
from gateway.protocols.fields import Body, field

INFO_PATHS = ("/server_info", "/get_server_info")  # the second is the older name
SALTS_FROM = (1, 0)  # the first version known to heed `cache_salt`; some older ones take it and ignore it
CONTINUING_FLAGS = ("continue_final_message", "add_generation_prompt")


class RankLoad(msgspec.Struct):
    num_running_reqs: int
    num_waiting_reqs: int = 0


class Loads(msgspec.Struct):
    loads: list[RankLoad]


class Sglang(FixedContextEngine):
    truncates = False  # but for --allow-auto-truncate
    caches = shares_cache = keeps_prompts = counts = may_continue = True
    limit_must_fit = True
    census_page = "/v1/loads"  # its metrics are off by default, and lag by many steps
    steady_probe: Mapping[str, Any] = {"ignore_eos": True}

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._info: dict[str, Any] | None = None  # until it has been read
        self._adapters: dict[str, str] = {}  # a LoRA adapter's name -> the name that selects it

    async def survey(self) -> list[Facts]:
        cards = await self.cards()
        self._adapters = {card["id"]: f"{card['parent']}:{card['id']}" for card in cards if card.get("parent")}
        if self._info is None:
            self._info = await self._read_info()
        info = self._info or {}
        self.launches = {card["id"]: Launch(str(info["model_path"])) for card in cards if info.get("model_path")}
        self.truncates = bool(info.get("allow_auto_truncate"))
        self.caches = self.shares_cache = self.keeps_prompts = not info.get("disable_radix_cache")
        ranks = info.get("internal_states") or [{}]  # one for each data-parallel rank
        slots = sum(positive(rank.get("effective_max_running_requests_per_dp")) or 0 for rank in ranks)
        slots = slots or positive(info.get("max_running_requests")) or self.default_slots
        pool = (positive(info.get("max_total_num_tokens")) or 0) * len(ranks) or None
        # The longest prompt is a little under the context, or under the pool if that is smaller.
        limits = [*map(context_of, cards), *map(positive, (info.get("context_length"), info.get("max_req_input_len")))]
        context = min(filter(None, limits), default=None)
        return [
            Facts(card["id"], slots=slots, context=context, context_pool=pool, runner=card.get("parent") or card["id"])
            for card in cards
        ]

    async def _read_info(self) -> dict[str, Any] | None:
        """Empty if the page is closed to us, and None if it is worth asking again."""
        for path in INFO_PATHS:
            try:
                return await self.connection.json(path)
            except Fault as fault:
                if fault.kind is Kind.BUSY or not 200 <= fault.status < 500:
                    return None
        return {}

    async def _count_requests(self, model: str, may_be_asleep: bool) -> int:
        ranks = msgspec.json.decode(await self.connection.fetch(self.census_page), type=Loads).loads
        return sum(rank.num_running_reqs + rank.num_waiting_reqs for rank in ranks)

    def forget(self) -> None:
        super().forget()
        self._info = None

    def ask_running_count(self, body: Body) -> None:
        ask_continuous_usage(body)

    def adapt(self, body: Body, api: Api) -> None:
        body["model"] = self._adapters.get(body["model"], body["model"])  # the base model would answer to a bare name
        respell_sampling(body)

    def keep_apart(self, body: Body, api: Api, salt: str) -> None:
        if api in GENERATING:  # its other APIs have no salt
            body["cache_salt"] = salt

    def keeps_groups_apart(self, api: Api) -> bool:
        return api in GENERATING and (release_of((self._info or {}).get("version")) or (0, 0)) >= SALTS_FROM

    async def count(self, body: Body, api: Api) -> int | None:
        if api is Api.CHAT and field(body, "continue_final_message"):
            return await self._count_continuing(body)
        return await count_at_tokenize(self.connection, body) if api in (Api.CHAT, Api.COMPLETIONS) else None

    async def _count_continuing(self, body: Body) -> int | None:
        """Its /tokenize refuses the flags. In chat, it puts the last message's text after the prompt of the others."""
        *earlier, last = field(body, "messages")
        question = {name: value for name, value in body.items() if name not in CONTINUING_FLAGS}
        asked = await count_at_tokenize(self.connection, question | {"messages": earlier})
        said = await self.count_text(body["model"], last["content"]) if isinstance(last.get("content"), str) else None
        return asked + said if asked and said else None

    async def count_text(self, model: str, text: str) -> int | None:
        return await count_at_tokenize(self.connection, {"model": model, "prompt": text, "add_special_tokens": False})

    async def continues(self, body: Body, prefix: str, reasoning: bool) -> bool:
        """It drops the last message's reasoning, and puts the text into the think block that the template opens."""
        return not (reasoning or last_reasoning(body) or NEVER_CONTINUES.search(body["model"]))
