"""An uploaded recording, and how long it is."""

import io
import mimetypes
import re
import wave
from typing import NamedTuple, Self

from tinytag import TinyTag

# Bytes a second. A header may be wrong or absent, as in a recording that was written while it was made.
LEAST_RATE, MOST_RATE = 500, 1_200_000
ASSUMED_RATE = 4000  # low for speech, so that a recording of unknown length is not taken for a short one
EXTENSION = re.compile(r"\.[a-z0-9]{1,5}\Z")


class Sound(NamedTuple):
    data: bytes
    seconds: float
    name: str  # for its lane, which may log it, and so gets only the extension of the client's

    @classmethod
    def of(cls, data: bytes, filename: str) -> Self:
        extension = EXTENSION.search(filename.lower())
        return cls(data, _seconds(data), f"audio{extension[0] if extension else ''}")

    @classmethod
    def of_silence(cls, seconds: float) -> Self:
        file, rate = io.BytesIO(), 16_000
        with wave.open(file, "wb") as writer:
            writer.setparams((1, 2, rate, 0, "NONE", ""))
            writer.writeframes(bytes(2 * round(rate * seconds)))
        return cls(file.getvalue(), seconds, "audio.wav")

    @property
    def content_type(self) -> str:
        return mimetypes.guess_type(self.name)[0] or "application/octet-stream"


def _seconds(data: bytes) -> float:
    try:
        stated = TinyTag.get(file_obj=io.BytesIO(data), tags=False).duration
    except Exception:  # whether it is sound is for the lane to judge
        stated = None
    is_plausible = stated and len(data) / MOST_RATE <= stated <= len(data) / LEAST_RATE
    return stated if stated and is_plausible else len(data) / ASSUMED_RATE
