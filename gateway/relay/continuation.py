"""Where one attempt's part of an answer meets the next one's."""

from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.protocols.delta import Delta
from gateway.protocols.request import Prefix

THINK_TAG = "<think>"


class BadJoin(Fault):
    """What a lane wrote shows that it has not gone on from the end of the answer."""

    def __init__(self, summary: str) -> None:
        super().__init__(Kind.UNSUPPORTED, summary)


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
                raise BadJoin("would go on in its reasoning, not in the answer")
            if self._reasoning_space:
                delta.reasoning, self._reasoning_space = _without_repeat(delta.reasoning, self._reasoning_space)
                delta.trimmed = True
        if delta.text:
            if self._must_go_on_in_text and self._is_stray_tag(delta.text):
                raise BadJoin("would write a think tag in the middle of the answer")
            self._must_go_on_in_text = False
            if self._text_space:
                delta.text, self._text_space = _without_repeat(delta.text, self._text_space)
                delta.trimmed = True

    def _is_stray_tag(self, text: str) -> bool:
        """A lane that leaves reasoning in the text may rightly close it here, but never opens it."""
        return text.lstrip().startswith(THINK_TAG) and THINK_TAG not in self.prefix.text


def _without_repeat(written: str, space: str) -> tuple[str, str]:
    """What is new in `written`, and how much of the space may yet be repeated."""
    repeated = 0
    while repeated < min(len(written), len(space)) and written[repeated] == space[repeated]:
        repeated += 1
    return written[repeated:], space[repeated:] if repeated == len(written) else ""
