"""whisper.cpp's whisper-server. It has one model, lists none, and takes one recording at a time."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from gateway.core.fleet.server import Naming
from gateway.domain import HEARING, SOUND_TOKENS, Api, Facts, Kind
from gateway.engines.faults import Fault
from gateway.engines.openai import Engine, OnClose
from gateway.protocols.fields import Body
from gateway.protocols.request import Request
from gateway.protocols.speech.requests import Transcription

MODEL, USUAL_PATH = "whisper", "/inference"
NOT_FOUND = "File Not Found ("  # how it alone begins a 404
FORM_ACTION = re.compile(r'<form action="(/[\w/-]+)" method="POST"')
# Always sent. Its own default language is English, and up to 1.8 a request that fails leaves its fields to the next.
DEFAULTS: Body = {
    "language": "auto", "response_format": "json", "prompt": "", "temperature": 0, "offset_t": 0, "duration": 0,
    "detect_language": False, "no_timestamps": False,
}  # fmt: skip
# How audio files begin. Up to 1.8 it first tries an upload's content as the path of a file on its own machine.
AUDIO = re.compile(rb"RIF[FX]|RF64|riff|ID3|\xff|fLaC|OggS|\x00|\x1aE\xdf\xa3|FORM|caff|#!AMR|0&\xb2u|[\x02\x03]ds[s2]")


class WhisperCpp(Engine):
    naming = Naming.ANY_FOR_ITS_ONE
    default_slots = 1
    serves_pages_while_busy = True
    read_step = 30 * SOUND_TOKENS  # it looks at the socket at least once in each window of sound
    _path: str | None = None  # its --inference-path

    async def survey(self) -> list[Facts]:
        await self.connection.json("/health")
        self._path = self._path or await self._find_path()
        return [Facts(MODEL, one_slot=True, lacks=frozenset(Api) - HEARING)]

    async def _find_path(self) -> str:
        """OpenAI's, which is the usual choice, or else the one that the form on its front page posts to."""
        if await self._serves(Api.TRANSCRIPTIONS.path):
            return Api.TRANSCRIPTIONS.path
        page = b""
        with suppress(Fault):
            page = await self.connection.fetch("/")
        found = FORM_ACTION.search(page.decode(errors="replace"))
        return found[1].removeprefix(urlsplit(self.connection.url).path) if found else USUAL_PATH

    async def _serves(self, path: str) -> bool:
        """It refuses a request with no file, but only after any recording that it is working on."""
        try:
            await self.connection.fetch(path, {}, timeout=2)
        except Fault as fault:
            if not fault.status and fault.kind is not Kind.TIMEOUT:
                raise
            if not fault.status:  # a server that has stalled altogether times out here too, and is asked again
                await self.connection.fetch("/health", timeout=1)
            return fault.kind in (Kind.REFUSED, Kind.TIMEOUT)
        return True

    def forget(self) -> None:
        super().forget()
        self._path = None

    def path_of(self, request: Request) -> str:
        return self._path or USUAL_PATH

    def check(self, request: Request) -> None:
        if isinstance(request, Transcription) and not AUDIO.match(request.sound.data):
            raise Fault(Kind.REFUSED, "was not sent the file", 400, "The `file` is not in a known audio format.")

    def adapt(self, body: Body, api: Api) -> None:
        body |= DEFAULTS | body | {"translate": api is Api.TRANSLATIONS}

    def on_close(self, model: str) -> OnClose:
        return OnClose.STOPS
