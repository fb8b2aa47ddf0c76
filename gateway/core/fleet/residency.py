"""What has been learned about one server's loaded models: how many fit, and how long each takes to load."""

from collections import Counter
from collections.abc import Iterable, Sequence, Set

from gateway.domain import Facts

ASSUMED_LOAD = 10  # seconds, for a model that has not been timed and does not tell its size
ASSUMED_BYTES_PER_SECOND, SHORTEST_ASSUMED_LOAD = 500e6, 2
LOAD_MEMORY = 3  # loads
UNREPORTED_FOR = 6  # seconds, a little over those between health checks


class Residency:
    def __init__(self) -> None:
        self.loaded: frozenset[str] = frozenset()  # as last reported
        self.room_seen: int | None = None  # models; None until one load has been seen to evict another
        self.loads: Counter[str] = Counter()  # by model, whoever caused them
        self.swapped_at = 0.0  # when a request last began a load
        self.contexts: dict[str, int | None] = {}  # by model, as last reported or asked for; None for a default
        self._reported = False
        self._contexts_reported: dict[str, int] = {}
        self._runners: dict[str, str] = {}  # by model, where the server tells
        self._remote: set[str] = set()  # models that it passes on to another server, and so needs no room for
        self._seconds: dict[str, float] = {}
        self._unreported: dict[str, float] = {}  # models that have answered since, and when

    def runner_of(self, model: str) -> str:
        """The same for all the names of one set of weights, which one load serves."""
        return self._runners.get(model, model)

    def room_taken_by(self, models: Iterable[str]) -> int:
        return len(set(map(self.runner_of, models)))

    def take_report(self, models: Sequence[Facts], in_use: Set[str]) -> None:
        """`in_use` are the models that have leases."""
        self._runners = {facts.model: facts.runner for facts in models if facts.runner}
        self._remote = {facts.model for facts in models if facts.remote}
        models, in_use = [facts for facts in models if not facts.remote], in_use - self._remote
        before, now = self.loaded, frozenset(facts.model for facts in models if facts.loaded or facts.loaded_context)
        asked_for, taken = in_use | self._unreported.keys(), self.room_taken_by(now)
        gained, still_loading = self._newly_loaded(now, asked_for), asked_for - before - now
        if before - now and (gained or still_loading):
            self.room_seen = taken + (not gained)
        elif self.room_seen:
            self.room_seen = max(self.room_seen, taken)  # what seemed an eviction may have been an idle time-out
        self.loads.update(gained if self._reported else ())
        self._take_contexts(models, in_use)
        self.loaded, self._reported = now, True
        self._unreported = {model: at for model, at in self._unreported.items() if model not in now}

    def recall_room(self, room: int) -> None:
        """From before a restart. The server may have been given more since."""
        self.room_seen = self.room_seen or max(room, self.room_taken_by(self.loaded))

    def _take_contexts(self, models: Sequence[Facts], in_use: Set[str]) -> None:
        reported = {facts.model: facts.loaded_context for facts in models if facts.loaded_context}
        before = self._contexts_reported
        reloaded = [model for model in reported if before.get(model, reported[model]) != reported[model]]
        self.loads.update(self._one_name_each(reloaded, in_use).values())
        # For a model that is in use, the report may be from before its load.
        self.contexts = {**reported, **{model: asked for model, asked in self.contexts.items() if model in in_use}}
        self._contexts_reported = reported

    def _newly_loaded(self, loaded: Set[str], asked_for: Set[str]) -> list[str]:
        running_before = set(map(self.runner_of, self.loaded))
        names = self._one_name_each(loaded - self.loaded, asked_for)
        return [model for runner, model in names.items() if runner not in running_before]

    def _one_name_each(self, models: Iterable[str], asked_for: Set[str]) -> dict[str, str]:
        """By runner; by preference a name that was asked for."""
        names: dict[str, str] = {}
        for model in sorted(models, key=lambda model: (model not in asked_for, model)):
            names.setdefault(self.runner_of(model), model)
        return names

    def note_answer(self, model: str, now: float) -> None:
        """It must be loaded now, though a short answer can end before the next report says so."""
        if model not in self.loaded and model not in self._remote:
            self._unreported = {model: now}

    def note_load_begun(self, model: str, context: int | None, now: float) -> None:
        self.contexts[model] = context
        self.swapped_at, self._unreported = now, {}  # it may evict what has just answered

    def has_just_answered(self, model: str, now: float) -> bool:
        return model in self._unreported and now < self._unreported[model] + UNREPORTED_FOR

    def note_load(self, model: str, seconds: float) -> None:
        known = self._seconds.get(model, seconds)
        self._seconds[model] = max(known + (seconds - known) / LOAD_MEMORY, 0)

    def measured_load(self, model: str) -> float | None:
        return self._seconds.get(model)

    def load_seconds(self, facts: Facts) -> float:
        if facts.model in self._seconds:
            return self._seconds[facts.model]
        return max(facts.size / ASSUMED_BYTES_PER_SECOND, SHORTEST_ASSUMED_LOAD) if facts.size else ASSUMED_LOAD
