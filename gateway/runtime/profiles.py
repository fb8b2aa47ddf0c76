"""Profiles on disk, one JSON file a lane. Trouble with the folder or a file is a warning, and never stops serving."""

import logging
import os
import tempfile
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.config.models import Gpu
from gateway.core.fleet.lane import Lane, digest
from gateway.core.fleet.server import server_name
from gateway.core.model.speed.curve import Curve, Sample
from gateway.core.model.speed.profile import Profile, Solo
from gateway.core.model.speed.sound import SoundCost
from gateway.domain import Facts

log = logging.getLogger("pacelane")

FORMAT_VERSION = 1
Amount = Annotated[float, Meta(gt=0, lt=1e12)]
Size = Annotated[float, Meta(ge=0, lt=1e15)]
Batch = Annotated[int, Meta(ge=1, le=100_000)]


class About(Struct):
    """What was measured. It names no host, address or path, except in `lane` and perhaps the models."""

    lane: str
    model: str
    engine: str
    quantization: str | None = None
    gpus: list[str] | None = None  # card names; None if unknown, and empty for a CPU lane
    context: int | None = None
    # So that a plan can simulate the lane without asking its engine. A stored profile may lack them.
    slots: Annotated[int, Meta(ge=1)] | None = None
    context_pool: int | None = None
    experts: tuple[Batch, Batch] | None = None  # total, active
    keeps_prompts: bool | None = None
    slices: bool | None = None
    may_continue: bool | None = None
    pause_loss: Annotated[float, Meta(ge=0, le=1)] | None = None  # the share of its tokens that a resume reads again
    pods: Annotated[int, Meta(ge=1, le=10_000)] = 1
    cache_tokens: Annotated[int, Meta(ge=0)] | None = None  # that its prompt cache was found to hold
    # An upgrade can rename a model, and leave the profile of its old name behind. These tell the two apart.
    asked_model: str | None = None  # its lane's `model` in routes.yaml
    listed: list[str] | None = None  # the digest of each model's name that its server had

    @classmethod
    def of(cls, lane: Lane, gpus: list[str] | None, pods: int) -> "About":
        engine, facts = lane.server.engine, lane.facts or Facts("")
        return cls(
            lane=lane.spec.entry + lane.name.removeprefix(server_name(lane.spec.entry, lane.spec.pod)),  # of no one pod
            model=lane.model,
            engine=engine.name,
            quantization=lane.quantization,
            gpus=gpus,
            context=lane.context,
            slots=lane.slots,
            context_pool=lane.limits.context_pool,
            experts=facts.experts,
            keeps_prompts=engine.keeps_prompts,
            slices=engine.slices and facts.slices,
            may_continue=engine.may_continue,
            pause_loss=lane.cache.loss,
            pods=pods,
            cache_tokens=lane.cache.learned.tokens,
            asked_model=lane.settings.model,
            listed=[digest(each.model) for each in lane.server.report.models] or None,
        )


class Saved(Struct):
    version: int
    identity: str
    saved_at: float  # on the wall clock
    about: About
    count: int = 0
    samples: list[tuple[Batch, Size, Amount, Amount]] = []  # batch, context tokens, seconds per token, weight
    solos: list[tuple[Amount, Size]] = []  # seconds per token, context tokens
    prefills: list[list[Amount]] = []  # seconds per token, by size of prompt
    stalls: list[Amount] = []
    sharing: list[tuple[Amount, Amount]] = []
    bundles: list[Amount] = []  # tokens per event
    token_rates: tuple[Amount, Amount, Amount] | None = None
    token_evidence: tuple[Size, Size, Size] = (0, 0, 0)
    joules: Size = 0
    metered: Size = 0
    sound: dict[str, list[Amount]] = {}  # seconds per token, for hearing and for speaking

    @classmethod
    def of(cls, profile: Profile, about: About) -> "Saved":
        rates, seen = profile.tokenizer.rates, profile.tokenizer.seen
        return cls(
            version=FORMAT_VERSION,
            identity=profile.identity,
            saved_at=time.time(),
            about=about,
            count=profile.count,
            samples=[(sample.batch, sample.context, sample.step, sample.weight) for sample in profile.curve.samples],
            solos=[(solo.step, solo.context) for solo in profile.solos],
            prefills=[list(times) for times in profile.prefills],
            stalls=list(profile.stalls),
            sharing=list(profile.sharing),
            bundles=list(profile.event_sizes),
            token_rates=(rates[0], rates[1], rates[2]),
            token_evidence=(seen[0], seen[1], seen[2]),
            joules=profile.joules,
            metered=profile.metered,
            sound=profile.sound.saved,
        )

    def profile(self) -> Profile:
        profile = Profile(self.identity)
        profile.curve = Curve(Sample(*sample) for sample in self.samples)
        # No restored run counts as recent: a lane that was too slow gets a new trial.
        profile.solos.extend(Solo(float("-inf"), *solo) for solo in self.solos)
        for times, saved in zip(profile.prefills, self.prefills, strict=False):
            times.extend(saved)
        profile.stalls = deque(self.stalls or profile.stalls, profile.stalls.maxlen)
        profile.sharing.extend(self.sharing)
        profile.event_sizes.extend(self.bundles)
        profile.sound = SoundCost(self.sound)
        if self.token_rates:
            profile.tokenizer.rates, profile.tokenizer.seen = list(self.token_rates), list(self.token_evidence)
        profile.count, profile.joules, profile.metered = self.count, self.joules, self.metered
        profile.summarise()
        return profile


class _Versioned(Struct):
    version: int


def default_state_dir() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")) / "pacelane"


def decode(data: bytes) -> Saved:
    if (version := msgspec.json.decode(data, type=_Versioned).version) != FORMAT_VERSION:
        raise ValueError(f"it has format {version}, and this Pacelane reads format {FORMAT_VERSION}")
    return msgspec.json.decode(data, type=Saved)


class Store:
    """With no folder, profiles last as long as the process."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder / "profiles" if folder else None
        self._known: dict[str, Saved] = {}  # by lane id
        self.unwritten: dict[str, bytes] = {}
        self._warned = False
        with suppress(OSError):
            for path in sorted(self.folder.glob("*.json")) if self.folder else ():
                try:
                    self._known[path.stem] = decode(path.read_bytes())
                except (OSError, ValueError, RecursionError) as error:
                    log.warning("ignoring the profile %s, so its lane is measured again: %s", path, error)

    def saved(self) -> list[Saved]:
        return list(self._known.values())

    def by_lane_id(self) -> dict[str, Saved]:
        return dict(self._known)

    def get(self, lane_id: str, identity: str) -> Profile:
        saved = self._known.get(lane_id)
        return saved.profile() if saved and saved.identity == identity else Profile(identity)

    def read(self, data: bytes) -> Profile | None:
        """Another replica's snapshot, unless it has another release's format."""
        try:
            return decode(data).profile()
        except ValueError:
            return None

    def is_behind(self, lane: Lane) -> bool:
        profile, known = lane.profile, self._known.get(lane.spec.profile_id)
        if not (known and known.identity == profile.identity):
            return bool(profile.count or profile.sound.saved)
        if profile.count == known.count and not lane.spec.pod:
            return profile.sound.saved != known.sound
        # Of pods, which have one profile between them, the one that has been measured most is kept.
        return profile.count > known.count if lane.spec.pod else profile.count not in (0, known.count)

    def put(self, lane: Lane, cards: Mapping[int, Gpu], pods: int = 1) -> bytes:
        """Takes a snapshot for `write`, and returns it. `cards` are its host's."""
        gpus = lane.placement.gpus
        names = None if gpus is None else [cards.get(index, Gpu()).name or "unknown" for index in sorted(gpus)]
        self._known[lane.spec.profile_id] = saved = Saved.of(lane.profile, About.of(lane, names, pods))
        self.unwritten[lane.spec.profile_id] = msgspec.json.encode(saved)
        return self.unwritten[lane.spec.profile_id]

    def write(self) -> bool:
        """Whether all were written. It blocks, so it belongs in a thread."""
        try:
            for lane_id, data in list(self.unwritten.items()):
                if self.folder:
                    replace_file(self.folder / f"{lane_id}.json", data)
                if self.unwritten.get(lane_id) is data:
                    self.unwritten.pop(lane_id, None)
        except OSError as error:
            if not self._warned:
                log.warning("profiles cannot be saved in %s (%s); see --state-dir", self.folder, error.strerror)
            self._warned = True
            return False
        return True


def replace_file(path: Path, data: bytes) -> None:
    """Writes a file of the state folder whole or not at all. It blocks."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError, ValueError, RecursionError):
        if (version := msgspec.json.decode(path.read_bytes(), type=_Versioned).version) > FORMAT_VERSION:
            path.replace(path.with_suffix(f".v{version}"))  # a later release's work is not this one's to destroy
    descriptor, draft = tempfile.mkstemp(".tmp", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
