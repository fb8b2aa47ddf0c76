"""What has been measured about one lane's speed."""

from bisect import bisect
from collections import deque
from typing import NamedTuple

from gateway.core.prompts import Tokenizer
from gateway.core.speed.curve import SURPRISE, TELLING, Curve, Sample, quantile

VERDICT_SAMPLES = 3  # solo runs that must agree before a lane is called too slow
AGREEING = 1.25  # speeds within this factor of each other agree
FIRST_DOUBT, VERDICT_LIFE = 25, 900  # seconds for which a solo run counts as recent
PROMPT_CLASSES = (256, 2048, 16384)  # overhead slows short prompts and attention long ones, so each has its own speed
SHORTEST_PREFILL = 32  # tokens; the time of a shorter prompt is all overhead
FADING = 256  # samples alone, for each sample beside a neighbour that is forgotten
ENERGY_MEMORY = 100_000  # tokens after which older readings have mostly faded
PREFILL_PER_DECODE = 4  # with nothing measured, assume a CPU's ratio; GPUs reach 6 to 80


class Solo(NamedTuple):
    """One request that had the hardware to itself."""

    at: float
    step: float
    context: float


class Profile:
    def __init__(self, identity: str = "") -> None:
        self.identity = identity  # the engine build, model, quantization and placement that it was measured on
        self.curve = Curve()
        self.tokenizer = Tokenizer()
        self.declared_prefill: float | None = None
        self.solos: deque[Solo] = deque(maxlen=VERDICT_SAMPLES)
        self.prefills: list[deque[float]] = [deque(maxlen=5) for _ in range(len(PROMPT_CLASSES) + 1)]  # s per token
        self.stalls: deque[float] = deque([1.0] * 4, maxlen=12)  # seconds frozen / seconds of predicted prefill
        self.sharing: deque[tuple[float, float]] = deque(maxlen=16)  # (step / sum of busy lanes' steps, weight)
        self.bundles: deque[float] = deque(maxlen=5)  # tokens per event
        self.stall_factor = self.correction = 1.0
        self.fallen = False  # it has become much slower than it was
        self.steady_since: float | None = None  # when its speed alone last changed much
        self.quickest = float("inf")  # the shortest step of any solo run
        self.suspect = False  # a reply that could not be timed took far too long
        self.count = 0  # samples ever taken
        self.joules = self.metered = 0.0  # energy, and the tokens written with it
        self._per_token: list[float | None] = [None] * len(self.prefills)

    @property
    def tokens_per_event(self) -> float:
        """The least of recent replies, since crediting tokens that were not written would break floors."""
        return min(self.bundles, default=1)

    @property
    def joules_per_token(self) -> float | None:
        return self.joules / self.metered if self.metered else None

    def solo_speed(self, context: float, now: float) -> tuple[float | None, bool]:
        """The speed of one stream alone, and whether the evidence is enough to call the lane too slow."""
        curve = self.curve
        if not self.solos:
            return (1 / curve.declared, True) if curve.declared else (None, False)
        # A guess about contexts far past any seen must not shut a lane out, since no short probe could disprove it.
        context = min(context, 4 * curve.longest)
        steps = [max(run.step + curve.context_cost * (context - run.context), run.step / 5) for run in self.solos]
        if len(steps) == VERDICT_SAMPLES and self._recent(now) and min(steps) > steps[-1] / AGREEING:
            return 1 / min(steps), True
        if curve.declared and all(curve.declared / AGREEING < step < curve.declared * AGREEING for step in steps):
            return 1 / min(*steps, curve.declared), True  # the first samples bear the admin out
        return 1 / steps[-1], False

    def _recent(self, now: float) -> bool:
        """A lane that is served below its floor may never be idle for a probe. So if it has been faster, its verdict
        lapses soon, and then ever less often."""
        last = self.solos[-1]
        if self.steady_since is not None and last.step > self.quickest * 1.1:  # noqa: SIM102
            if now - last.at > max(last.at - self.steady_since, FIRST_DOUBT):
                return False
        return now - self.solos[0].at < VERDICT_LIFE

    def prefill_seconds(self, tokens: float) -> float | None:
        size = bisect(PROMPT_CLASSES, tokens)
        for per_token in self._per_token[size:]:
            if per_token:
                return tokens * per_token
        if self.declared_prefill:
            return tokens / self.declared_prefill
        for per_token in reversed(self._per_token[:size]):
            if per_token:
                return tokens * per_token
        alone = self.curve.predict(1, 0)
        return tokens * alone[0] / PREFILL_PER_DECODE if alone else None

    def add_step(self, sample: Sample, trusted: bool = False) -> None:
        change = self.curve.add(sample, trusted)
        self.count += 1
        if self.correction > 1 and self.count % FADING == 0:
            # A correction that keeps neighbours apart gets no new samples, so it has to fade.
            self.sharing.popleft()
            self.summarise()
        if change != 1:
            self.fallen = change > 1
            for times in self.prefills:
                if times:
                    hint = times[-1] * change
                    times.clear()
                    times.append(hint)
            self.summarise()

    def add_solo(self, run: Solo) -> None:
        if not (
            self.solos and self.steady_since is not None and 1 / AGREEING < run.step / self.solos[-1].step < AGREEING
        ):
            self.steady_since = run.at
        self.solos.append(run)
        self.suspect = False
        self.quickest = min(self.quickest, run.step)

    def add_prefill(self, tokens: int, seconds: float) -> None:
        if tokens >= SHORTEST_PREFILL and seconds > 0:
            size = bisect(PROMPT_CLASSES, tokens)
            self.prefills[size].append(seconds / tokens)
            self._per_token[size] = _median(self.prefills[size])

    def add_stall(self, ratio: float) -> None:
        self.stalls.append(min(max(ratio, 0.25), 4))
        self.summarise()

    def add_sharing(self, ratio: float, weight: float) -> None:
        recent = [*self.sharing, (min(max(ratio, 0.05), 20), weight)][-2:]
        if len(recent) == 2 and all(each > self.correction * SURPRISE and size >= TELLING for each, size in recent):
            self.sharing = deque(recent[:1], self.sharing.maxlen)  # as with the curve, two in a row mean a change
        self.sharing.append(recent[-1])
        self.summarise()

    def add_energy(self, joules: float, tokens: float) -> None:
        kept = ENERGY_MEMORY / (ENERGY_MEMORY + tokens)
        self.joules, self.metered = self.joules * kept + joules, self.metered * kept + tokens

    def summarise(self) -> None:
        self._per_token = [_median(times) if times else None for times in self.prefills]
        self.stall_factor = quantile(((ratio, 1) for ratio in self.stalls), 0.75)
        self.correction = quantile(self.sharing, 0.6) if self.sharing else 1


def _median(values: deque[float]) -> float:
    return sorted(values)[len(values) // 2]
