"""Where one attempt's part of an answer meets the next one's."""

from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.protocols.delta import Delta
from gateway.protocols.request import Prefix


class Continuation:
    """Engines double or drop white space at the end of a prefix, so it is left off and not repeated when it comes."""

    def __init__(self, text: str, reasoning: str) -> None:
        """Takes all that the answer has said so far."""
        answering = bool(text.strip())
        self.in_reasoning = bool(reasoning.strip()) and not answering
        # Reasoning that has ended is not where the lane goes on, so it stays as it was.
        self.prefix = Prefix(text.rstrip(), reasoning if answering and reasoning.strip() else reasoning.rstrip())
        self._text_space = text[len(self.prefix.text) :]  # these two the client has had, and the lane has not
        self._reasoning_space = reasoning[len(self.prefix.reasoning) :]
        self._must_go_on_in_text = answering

    @property
    def last_words(self) -> str:
        """What the lane's prompt must end with."""
        return self.prefix.reasoning if self.in_reasoning else self.prefix.text

    def join(self, delta: Delta) -> None:
        """Trims, in place, a delta of the attempt that continues."""
        if delta.reasoning:
            if self._must_go_on_in_text:
                raise Fault(Kind.UNSUPPORTED, "would go on in its reasoning, not in the answer")
            if self._reasoning_space:
                delta.reasoning, self._reasoning_space = _without_repeat(delta.reasoning, self._reasoning_space)
                delta.trimmed = True
        if delta.text:
            self._must_go_on_in_text = False
            if self._text_space:
                delta.text, self._text_space = _without_repeat(delta.text, self._text_space)
                delta.trimmed = True


def _without_repeat(written: str, space: str) -> tuple[str, str]:
    """What is new in `written`, and how much of the space may yet be repeated."""
    repeated = 0
    while repeated < min(len(written), len(space)) and written[repeated] == space[repeated]:
        repeated += 1
    return written[repeated:], space[repeated:] if repeated == len(written) else ""
