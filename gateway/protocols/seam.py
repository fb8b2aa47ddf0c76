"""Where one lane's half of an answer meets the next one's."""

from itertools import takewhile
from typing import Any

import msgspec

from gateway.domain import Kind
from gateway.engines.faults import Fault
from gateway.protocols.chunks import Fields
from gateway.protocols.transcript import Transcript


class Seam:
    """Engines double or drop white space at the end of a prefix, so it is left off and not repeated when it comes."""

    def __init__(self, transcript: Transcript) -> None:
        content, reasoning = "".join(transcript.content), "".join(transcript.reasoning)
        self.in_reasoning = bool(reasoning.strip()) and not content.strip()
        said = reasoning if self.in_reasoning else content
        self.prefix = said.rstrip()
        self.message: dict[str, Any] = {"role": "assistant", "content": "" if self.in_reasoning else self.prefix}
        if reasoning.strip():
            thought = self.prefix if self.in_reasoning else reasoning
            self.message |= {"reasoning_content": thought, "reasoning": thought}
        self._owed = said[len(self.prefix) :]
        self._field = transcript.reasoning_field
        self._answering = bool(content.strip())
        self._joined = False

    def join(self, event: Fields) -> None:
        """Rewrites an event of the new lane's, in place."""
        choices = msgspec.json.decode(event["choices"]) if "choices" in event else None
        if not choices or not isinstance(delta := choices[0].get("delta"), dict):
            return
        delta.pop("role", None)
        thoughts = [delta.pop(name, None) for name in ("reasoning_content", "reasoning")]
        if thought := thoughts[0] or thoughts[1]:
            if self._answering and not self._joined:
                raise Fault(Kind.UNSUPPORTED, "would go on in its reasoning, not in the answer")
            delta[self._field or ("reasoning_content" if thoughts[0] else "reasoning")] = self._trim(thought)
        if isinstance(content := delta.get("content"), str) and content:
            if self.in_reasoning and not self._joined and self._field and not thought:
                self._owed = ""  # the reasoning had just ended
            delta["content"] = self._trim(content)
        event["choices"] = msgspec.Raw(msgspec.json.encode(choices))

    def _trim(self, text: str) -> str:
        repeated = sum(takewhile(bool, map(str.__eq__, self._owed, text)))
        self._owed = self._owed[repeated:] if repeated == len(text) else ""
        self._joined = True
        return text[repeated:]
