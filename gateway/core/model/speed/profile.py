"""What has been measured about one lane's speed."""

import math
import pickle
from bisect import bisect
from collections import deque
from statistics import median_high
from typing import NamedTuple

from gateway.core.model.speed.curve import Curve, Sample
from gateway.core.model.speed.estimates import MIN_TOKENS_TO_DETECT_CHANGE, ChangeDetector, Expiry, quantile, within
from gateway.core.model.speed.sound import SoundCost
from gateway.core.model.tokens import Tokenizer

SOLOS_FOR_A_VERDICT = 3  # runs that must agree before a lane is called too slow
AGREEMENT_FACTOR = 1.25  # speeds within this factor of each other agree
SLOWED_FACTOR = 1.1  # over its quickest step, from which a lane counts as having slowed
MIN_VERDICT_SECONDS, MAX_VERDICT_SECONDS = 25, 900
MAX_CONTEXT_FACTOR = 4  # over the longest context seen, up to which a verdict follows the cost of context

PROMPT_CLASS_TOKENS = (256, 2048, 16384)  # overhead slows short prompts and attention long ones
PREFILLS_KEPT = 5  # for each class
MIN_PREFILL_TOKENS = 32  # the time of a shorter prompt is all overhead
ASSUMED_PREFILL_TOKENS_PER_STEP = 4  # a CPU's ratio, for a lane with no prefill measured; GPUs reach 6 to 80

STALLS_KEPT = 12
ASSUMED_STALLS = (1.0,) * 4  # so that the first few measured ones cannot lower the factor
MAX_STALL_FACTOR = 4
SHARE_OF_STALLS_COVERED = 0.75

SHARING_KEPT = 16
MAX_SHARING_FACTOR = 20
FIRST_SHARING_MAX_AGE_SAMPLES = 256

REPLIES_KEPT = 5  # for tokens per event
ENERGY_MEMORY_TOKENS = 100_000  # after which older readings have mostly faded


class Solo(NamedTuple):
    """One request that had the hardware to itself."""

    at: float
    step: float
    context: float


class Profile:
    def __init__(self, identity: str = "") -> None:
        self.identity = identity  # the engine build, model, quantization and placement that it was measured on
        self.count = 0  # decode samples ever taken
        self.curve = Curve()
        self.drift = 1.0  # how much slower than predicted its latest sample was. The curve takes many to follow.
        self.tokenizer = Tokenizer()
        self.event_sizes: deque[float] = deque(maxlen=REPLIES_KEPT)  # tokens per event, for each reply

        self.solos: deque[Solo] = deque(maxlen=SOLOS_FOR_A_VERDICT)
        self.steady_since: float | None = None  # when its speed alone last changed much
        self.fallen = False  # it has become much slower than it was
        self.suspect = False  # a reply that could not be timed took far too long, or it is another pod's
        self._quickest_step = math.inf  # of any solo run

        self.declared_prefill: float | None = None  # tokens per second
        classes = range(len(PROMPT_CLASS_TOKENS) + 1)
        self.prefills: list[deque[float]] = [deque(maxlen=PREFILLS_KEPT) for _ in classes]  # seconds per token
        self._prefill_medians: list[float | None] = [None for _ in classes]

        self.sound = SoundCost()

        self.stalls = deque(ASSUMED_STALLS, maxlen=STALLS_KEPT)  # seconds frozen / seconds of predicted prefill
        self.stall_factor = 1.0

        self.sharing: deque[tuple[float, float]] = deque(maxlen=SHARING_KEPT)  # (step / sum of busy steps, weight)
        self.correction = 1.0
        self._sharing_age = 0  # decode samples since the last one beside a neighbour
        self._sharing_changes = ChangeDetector[tuple[float, float]]()
        self._sharing_expiry = Expiry(FIRST_SHARING_MAX_AGE_SAMPLES)

        self.joules = self.metered = 0.0  # energy, and the tokens written with it

    def snapshot(self) -> bytes:
        """All of it, for this process alone. One is taken each second, so it is pickled and not copied in Python."""
        return pickle.dumps(self)

    @staticmethod
    def restored(snapshot: bytes) -> "Profile":
        profile: Profile = pickle.loads(snapshot)
        return profile

    @property
    def tokens_per_event(self) -> float:
        """The least of recent replies, since crediting tokens that were not written would break floors."""
        return min(self.event_sizes, default=1)

    @property
    def joules_per_token(self) -> float | None:
        return self.joules / self.metered if self.metered else None

    def solo_speed(self, context: float, now: float) -> tuple[float | None, bool]:
        """The speed of one stream alone, and whether the evidence is enough to call the lane too slow."""
        curve = self.curve
        if not self.solos:
            return (1 / curve.declared, True) if curve.declared else (None, False)
        # A guess about contexts far past any seen must not shut a lane out, since no short probe could disprove it.
        context = min(context, MAX_CONTEXT_FACTOR * curve.longest)
        steps = [curve.context_cost.moved(run.step, context - run.context) for run in self.solos]
        quickest, latest = min(steps), steps[-1]
        if (
            len(steps) == SOLOS_FOR_A_VERDICT
            and within(latest / quickest, AGREEMENT_FACTOR)
            and not self._verdict_is_old(now)
        ):
            return 1 / quickest, True
        return 1 / latest, False

    def _verdict_is_old(self, now: float) -> bool:
        """A lane that is served below its floor may never be idle for a probe. So if it has been faster, its verdict
        lasts only as long again as the slow spell has."""
        oldest, latest = self.solos[0], self.solos[-1]
        if now - oldest.at >= MAX_VERDICT_SECONDS:
            return True
        if self.steady_since is None or latest.step <= self._quickest_step * SLOWED_FACTOR:
            return False
        slow_spell = latest.at - self.steady_since
        return now - latest.at > max(slow_spell, MIN_VERDICT_SECONDS)

    def is_stale(self, least_age: float, now: float) -> bool:
        """Whether its measured speed has gone unchecked for as long as it had held. Each check doubles that time."""
        if not self.solos or self.steady_since is None:
            return bool(self.curve.batches)
        checked_at = self.solos[-1].at
        return now - checked_at > min(max(checked_at - self.steady_since, least_age), MAX_VERDICT_SECONDS)

    def prefill_seconds(self, tokens: float) -> float | None:
        """From the best source: this class of prompt or a longer, the declared speed, a shorter, the decode step."""
        size = bisect(PROMPT_CLASS_TOKENS, tokens)
        for seconds_per_token in self._prefill_medians[size:]:
            if seconds_per_token:
                return tokens * seconds_per_token
        if self.declared_prefill:
            return tokens / self.declared_prefill
        for seconds_per_token in reversed(self._prefill_medians[:size]):
            if seconds_per_token:
                return tokens * seconds_per_token
        alone = self.curve.predict(1, 0)
        return tokens * alone.likely / ASSUMED_PREFILL_TOKENS_PER_STEP if alone else None

    def knows_prefill(self, tokens: float) -> bool:
        """Whether `prefill_seconds` is more than a guess from shorter prompts, which can be ten times too low."""
        return bool(self.declared_prefill or any(self._prefill_medians[bisect(PROMPT_CLASS_TOKENS, tokens) :]))

    def least_prefill_seconds(self, tokens: float) -> float:
        """By the quickest timing that bears on it, since a hiccup can only lengthen one. 0 where it is a guess."""
        sources = [*self.prefills[bisect(PROMPT_CLASS_TOKENS, tokens) :], [1 / (self.declared_prefill or math.inf)]]
        timed: list[float] = []
        for times in sources:
            if len(timed) < 2:  # a lone timing needs a second opinion
                timed += filter(None, times)
        return tokens * min(timed, default=0)

    def add_step(self, sample: Sample, trusted: bool = False) -> None:
        change = self.curve.add(sample, trusted)
        self.count += 1
        if change != 1:
            self.fallen = change > 1
            self._scale_prefills(change)
        self._age_sharing()
        predicted = self.curve.predict(sample.batch, sample.context)
        self._note_drift(sample.step / predicted.likely if predicted else 1, sample.weight)

    def _note_drift(self, error: float, weight: float) -> None:
        if weight >= MIN_TOKENS_TO_DETECT_CHANGE:
            self.drift = max(error, 1)

    def _scale_prefills(self, factor: float) -> None:
        """What slows decoding slows reading, and a probe's short prompt could not restore the longer classes."""
        for times in self.prefills:
            if times:
                hint = times[-1] * factor
                times.clear()
                times.append(hint)
        self.summarise()

    def _age_sharing(self) -> None:
        self._sharing_age += 1
        if self._sharing_expiry.is_due(self._sharing_age, over_worst_case=self.correction):
            self._sharing_expiry.postpone()
            self.sharing.clear()
            self.summarise()

    def add_solo(self, run: Solo) -> None:
        steady = bool(self.solos) and within(run.step / self.solos[-1].step, AGREEMENT_FACTOR)
        if self.steady_since is None or not steady:
            self.steady_since = run.at
        self.solos.append(run)
        self.suspect = False
        self._quickest_step = min(self._quickest_step, run.step)

    def add_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= MIN_PREFILL_TOKENS and seconds > 0:
            size = bisect(PROMPT_CLASS_TOKENS, tokens)
            self.prefills[size].append(seconds / tokens)
            self._prefill_medians[size] = median_high(self.prefills[size])

    def add_stall(self, ratio: float) -> None:
        self.stalls.append(_limited(ratio, MAX_STALL_FACTOR))
        self.summarise()

    def add_sharing(self, ratio: float, weight: float) -> None:
        ratio = _limited(ratio, MAX_SHARING_FACTOR)
        sample = ratio, weight
        comparable = weight >= MIN_TOKENS_TO_DETECT_CHANGE
        if comparable and (confirmed := self._sharing_changes.confirms(sample, ratio / self.correction)):
            self.sharing.clear()
            self.sharing.append(confirmed)
        self.sharing.append(sample)
        self._sharing_age = 0
        self.summarise()
        self._note_drift(ratio / self.correction, weight)

    def add_energy(self, joules: float, tokens: float) -> None:
        kept = ENERGY_MEMORY_TOKENS / (ENERGY_MEMORY_TOKENS + tokens)
        self.joules = self.joules * kept + joules
        self.metered = self.metered * kept + tokens

    def summarise(self) -> None:
        """Derives the figures that every admission reads from the samples that are kept."""
        self._prefill_medians = [median_high(times) if times else None for times in self.prefills]
        self.stall_factor = quantile(((ratio, 1) for ratio in self.stalls), SHARE_OF_STALLS_COVERED)
        self.correction = quantile(self.sharing) if self.sharing else 1


def _limited(ratio: float, factor: float) -> float:
    return min(max(ratio, 1 / factor), factor)
