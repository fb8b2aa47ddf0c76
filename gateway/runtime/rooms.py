"""Each server's learned room, on disk. Learning it again after a restart could cost an answer."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gateway.core.fleet.lane import Lane
from gateway.runtime.profiles import replace_file

log = logging.getLogger("pacelane")

FORMAT_VERSION = 1


class _Saved(Struct):
    version: int
    rooms: dict[str, Annotated[int, Meta(ge=1)]]  # models, under the profile id of each of the server's lanes


class Rooms:
    """`profiles` is the folder of profiles, beside which they are kept. With none, they last as long as the process."""

    def __init__(self, profiles: Path | None) -> None:
        self._path = profiles.with_name("rooms.json") if profiles else None
        self._known: dict[str, int] = {}
        try:
            saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved) if self._path else None
        except OSError:
            return
        except (ValueError, RecursionError) as error:
            log.warning("ignoring %s, so each server's room is learned again: %s", self._path, error)
            return
        if saved and saved.version == FORMAT_VERSION:
            self._known = saved.rooms

    def recall(self, lanes: Iterable[Lane]) -> None:
        """Gives these lanes' servers their saved room, unless they have shown one since."""
        for lane in lanes:
            if room := self._known.get(lane.spec.profile_id):
                lane.server.residency.recall_room(room)

    async def save(self, lanes: Iterable[Lane]) -> None:
        seen = {lane.spec.profile_id: room for lane in lanes if (room := lane.server.residency.room_seen)}
        if self._path is None or seen.items() <= self._known.items():
            return
        known = self._known | seen
        with suppress(OSError):  # it is tried again, and the profiles warn of a folder that cannot be written
            await asyncio.to_thread(replace_file, self._path, msgspec.json.encode(_Saved(FORMAT_VERSION, known)))
            self._known = known
