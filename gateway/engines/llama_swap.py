"""llama-swap, a proxy that starts a server for whichever model is asked for.

Anything that it passes on, /props included, loads the model and restarts its idle timer. So a model's settings are
asked for once, while it runs, and remembered. Its active profile may pin any name to another model, on /props too.
"""

import shlex
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from gateway.domain import Api, Facts, Kind
from gateway.engines.connection import Connection, Mender
from gateway.engines.faults import PAGE_IS_CLOSED, Fault
from gateway.engines.ik_llama import ENDINGS, IkLlama, is_ik_llama
from gateway.engines.koboldcpp import KoboldCpp, is_koboldcpp
from gateway.engines.llamacpp import respell_for_llama_cpp, with_props
from gateway.engines.llamacpp_tools import ToolTrials, has_tool_calls
from gateway.engines.openai import Card, Engine, OnClose, context_of
from gateway.hardware.launches import Launch
from gateway.protocols.fields import Body

Running = dict[str, dict[str, Any]]  # model -> its entry in /running


class Settings(NamedTuple):
    command: object  # that started the model's server
    props: dict[str, Any]  # empty if that server has no such page


class _Named(msgspec.Struct):
    model: Any = None


def _launch(settings: Settings) -> Launch:
    try:
        arguments = shlex.split(str(settings.command or ""), comments=True)
    except ValueError:
        arguments = []
    return Launch(str(settings.props.get("model_path") or ""), tuple(arguments))


class LlamaSwap(Engine):
    is_proxy = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._settings: dict[str, Settings] = {}  # by model
        self._seen_running: set[str] = set()  # it has run these under their own names, so they are no aliases
        self._pins: dict[str, str] = {}  # of its active profile: a name -> the name that serves it, or "" for none
        self._may_have_profiles = True
        self._tool_trials = ToolTrials()
        self._on_llama_cpp: dict[str, int | None] = {}  # a name that llama.cpp is known to serve -> its context
        self._runners: dict[str, str | None] = {}  # a name -> the model that serves it, or None for a peer's

    def attach(self, connection: Connection) -> None:
        super().attach(connection)
        connection.mender_for = self._mender_for

    async def survey(self) -> list[Facts]:
        cards, running = await self.cards(), await self._running()
        ready = _all_ready(running)
        knows_pins = (ready or any(_type_of(card) == "profile" for card in cards)) and await self._learn_pins()
        serving = {card["id"]: self._card_behind(card, cards) for card in cards}
        self._seen_running.update(running or ())
        if running and ready and knows_pins:
            await self._learn_settings(running, serving)
        models = [self._facts(card, serving[card["id"]], cards, running) for card in cards]
        self._runners = {
            name: None if each.remote else each.runner for each in models for name in (each.model, *each.aliases)
        }
        with_page = {model for model, settings in self._settings.items() if settings.props}
        self._on_llama_cpp = {facts.model: facts.context for facts in models if facts.runner in with_page}
        self.launches = {
            each.model: _launch(self._settings[each.runner]) for each in models if each.runner in with_page
        }
        return models

    async def identify(self, model: str, timeout: float) -> bool:
        if (runner := self._runners.get(model, model)) is None or runner in self._settings:
            return False
        await self._load_and_ask(runner, model, timeout)
        return True

    async def can_call_tools(self, model: str, timeout: float) -> bool:
        if (runner := self._runners.get(model, model)) and has_tool_calls(self._known_props(model)) is False:
            await self._load_and_ask(runner, model, timeout)  # its command may have been changed since it last ran
        return has_tool_calls(self._known_props(model)) is not False

    async def _load_and_ask(self, runner: str, name: str, timeout: float) -> None:
        try:
            self._settings[runner] = Settings(None, await self._props(name, timeout))
        except Fault as fault:
            if fault.may_pass:
                raise
            if fault.status < 500:  # or else the model may have failed to load
                self._settings[runner] = Settings(None, {})

    def _known_props(self, name: str) -> dict[str, Any]:
        settings = self._settings.get(self._runners.get(name, name) or "")
        return settings.props if settings else {}

    def engine_behind(self, model: str) -> Engine:
        """Only an engine that cuts prompts is told apart."""
        props = self._known_props(model)
        if not (kind := IkLlama if is_ik_llama(props) else KoboldCpp if is_koboldcpp(props) else None):
            return self
        engine = kind(self._upstream(model))
        engine.take_props(props)
        return engine

    def _upstream(self, name: str) -> Connection:
        return self.connection.under(f"/upstream/{quote(name)}")

    def _mender_for(self, path: str, body: bytes) -> Mender | None:
        if path not in ENDINGS or not any(is_ik_llama(settings.props) for settings in self._settings.values()):
            return None
        engine = self.engine_behind(str(msgspec.json.decode(body, type=_Named).model))
        return engine.mender_for(path, body) if isinstance(engine, IkLlama) else None

    def on_close(self, model: str) -> OnClose:
        return OnClose.STOPS_WHEN_QUIET if model in self._on_llama_cpp else OnClose.UNKNOWN

    def adapt(self, body: Body, api: Api) -> None:
        if body["model"] in self._on_llama_cpp:
            respell_for_llama_cpp(body, self._on_llama_cpp[body["model"]])

    def forget(self) -> None:
        self._settings.clear()
        self._pins, self._may_have_profiles = {}, True

    async def _running(self) -> Running | None:
        try:
            return {entry["model"]: entry for entry in (await self.connection.json("/running"))["running"] or ()}
        except (Fault, KeyError, TypeError):
            return None  # older versions lack the page, and a proxy may hide it

    async def _learn_pins(self) -> bool:
        """Reads the pins of the active profile. False if they cannot be known for now."""
        if not self._may_have_profiles:
            return True
        try:
            page = await self.connection.json("/api/profiles")
            active = (profile["pins"] for profile in page["profiles"] if profile["id"] == page["active"])
            self._pins = dict(next(active, None) or {})
        except Fault as fault:
            if fault.kind not in (Kind.UNSUPPORTED, Kind.REFUSED) and fault.status not in (200, 401, 403):
                return False
            self._may_have_profiles = False  # older versions lack the page, and a proxy may hide it
        except (KeyError, TypeError, ValueError):
            self._may_have_profiles = False
        return True

    def _card_behind(self, card: Card, cards: list[Card]) -> Card:
        """The card of what answers to this card's name. A model that is not listed gets a bare one."""
        if (target := self._pins.get(card["id"])) is None:
            return card
        listed = (each for each in cards if target == each["id"] or target in _aliases_of(each))
        return next(listed, {"id": target, "status": {"value": "unloaded"}})

    async def _learn_settings(self, running: Running, serving: dict[str, Card]) -> None:
        """`serving` has the card behind each listed name."""
        for model, entry in running.items():
            known = self._settings.get(model)
            if known and known.command == entry.get("cmd") and not self._tool_trials.is_due(known.props):
                continue
            other_names = (name for name, card in serving.items() if _model_behind(card) == model)
            if name := next(other_names, None) if model in self._pins else model:
                await self._ask_settings(model, name, entry.get("cmd"))
                return  # by now `running` is too old to be trusted for another

    async def _ask_settings(self, model: str, name: str, command: object) -> None:
        """`name` is one that leads to `model`."""
        try:
            props = await self._props(name)
        except Fault as fault:
            if fault.may_pass:
                return
            props = {}
        self._settings[model] = Settings(command, props)

    async def _props(self, name: str, timeout: float = 5) -> dict[str, Any]:
        """Empty if the model's server has no such page. Older versions pass it on only under /upstream."""
        pages = (self.connection, f"/props?model={quote(name, safe='')}"), (self._upstream(name), "/props")
        for connection, path in pages:
            try:
                props = await connection.json(path, timeout=timeout)
                return await self._tool_trials.corrected(props, self._upstream(name), "/apply-template", name)
            except Fault as fault:
                if fault.status not in PAGE_IS_CLOSED:
                    raise
        return {}

    def _is_loaded(self, card: Card, cards: list[Card], running: Running | None) -> bool:
        """The `status` of a card says `loaded` from the moment that a load begins."""
        model = _model_behind(card)
        if _type_of(card) == "peer":
            return True  # its status is always `unloaded`, though no request for it loads anything here
        if running and model in running:
            return running[model].get("state") == "ready"
        if running is None or card.get("status"):
            return self.is_loaded(card)
        # An older version does not mark its aliases. One is never listed as running, and has its model's title.
        ready = {name for name, entry in running.items() if entry.get("state") == "ready"}
        by_id = {each["id"]: each for each in cards}
        return model not in self._seen_running and _title(card) in [_title(by_id.get(name, {})) for name in ready]

    def _facts(self, card: Card, serving: Card, cards: list[Card], running: Running | None) -> Facts:
        model, loaded = _model_behind(serving), self._is_loaded(serving, cards, running)
        facts = Facts(card["id"], slots=self.default_slots, context=context_of(serving), loaded=loaded)
        if model in self._settings:
            facts = with_props(facts, self._settings[model].props)
        aliases = tuple(name for name in _aliases_of(card) if self._pins.get(name) == self._pins.get(card["id"]))
        return replace(facts, aliases=aliases, runner=model, remote=_type_of(serving) == "peer")


def _all_ready(running: Running | None) -> bool:
    """Whether a model runs and no swap is under way. In mid-swap, asking about one that is to go brings it back."""
    return bool(running and all(entry.get("state") == "ready" for entry in running.values()))


def _own_fields(card: Card) -> dict[str, Any]:
    """They are mixed with the `metadata` of its configuration, and count only if it has marked the card's type."""
    fields: dict[str, Any] = (card.get("meta") or {}).get("llamaswap") or {}
    return fields if fields.get("type") in ("model", "alias", "peer", "profile") else {}


def _type_of(card: Card) -> str | None:
    return _own_fields(card).get("type")


def _aliases_of(card: Card) -> list[str]:
    return _own_fields(card).get("aliases") or []


def _model_behind(card: Card) -> str:
    fields = _own_fields(card)
    return str(fields.get("modelID") if fields.get("type") == "alias" else card["id"])


def _title(card: Card) -> tuple[object, object]:
    return card.get("name"), card.get("description")
