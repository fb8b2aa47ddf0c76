"""How fast a simulated lane really is: as its profile says, without the margins that admission adds."""

from statistics import median

from gateway.config import models
from gateway.core.model.speed.profile import Profile
from gateway.runtime.profiles import Saved

FEW_SAMPLES = 20
FAR_CONTEXT = 4  # times the longest that was measured
NOTABLE_SHARE = 0.05  # of a lane's writing time


class Speeds:
    """It has a profile of its own, which stays as it was saved while the scheduler's goes on learning."""

    def __init__(self, saved: Saved | None, declared: models.Speed) -> None:
        self._profile = profile = saved.profile() if saved else Profile()
        profile.curve.declared = 1 / declared.decode if declared.decode else None
        profile.declared_prefill = declared.prefill
        self._largest = max(filter(profile.curve.is_measured, profile.curve.batches), default=1)
        self.sharing = profile.correction  # on the sum of the steps of lanes that take turns
        self.freeze = min(median(profile.stalls), 1)  # the share of a prefill for which it stops other streams
        self._seconds = self._past_largest = self._past_longest = self._shared = 0.0

    def step(self, batch: int, context: float) -> float:
        """Seconds per token. Past the largest batch measured, each stream adds what the ones before it did."""
        if batch <= self._largest or self._largest == 1:
            return self._predicted(batch, context)
        slope = (self._predicted(self._largest, 0) - self._predicted(1, 0)) / (self._largest - 1)
        return self._predicted(self._largest, context) + slope * (batch - self._largest)

    def _predicted(self, batch: int, context: float) -> float:
        step = self._profile.curve.predict(batch, context)
        assert step, "a lane with no speed is never simulated"
        return step.likely

    def prefill_seconds(self, tokens: int) -> float:
        return self._profile.prefill_seconds(tokens) or 0

    def note_use(self, seconds: float, batch: int, context: float, shared: bool) -> None:
        self._seconds += seconds
        self._past_largest += seconds * (batch > self._largest)
        self._past_longest += seconds * (context / batch > FAR_CONTEXT * self._profile.curve.longest)
        self._shared += seconds * shared

    def doubts(self) -> list[str]:
        """Where the replay has leant on more than was measured."""
        profile, notable, doubts = self._profile, NOTABLE_SHARE * self._seconds, []
        if not profile.curve.batches:
            doubts.append("it has no profile, so its declared `speed` is used, and batching gains nothing")
        else:
            if profile.count < FEW_SAMPLES:
                doubts.append(f"its speed was timed only {profile.count} times")
            if self._past_largest > notable:
                share = self._past_largest / self._seconds
                doubts.append(f"{share:.0%} of its writing is in batches over {self._largest}, the largest measured")
            if self._past_longest > notable:
                doubts.append(f"contexts go far past {profile.curve.longest:,.0f} tokens, the longest measured")
        if not (any(profile.prefills) or profile.declared_prefill):
            doubts.append("its prefill speed is a guess")
        if self._shared > notable and not profile.sharing:
            doubts.append("it was never timed beside a busy neighbour")
        return doubts
