"""Tells whether a program is still writing a file, which its contents cannot show.

It knows of writers on this machine, on Linux. Where it cannot know, it says that there is none.
"""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from inotify_simple import INotify, flags, masks

REPLACED = flags.MOVED_FROM | flags.MOVED_TO | flags.DELETE
WATCHED = flags.OPEN | flags.MODIFY | masks.CLOSE | REPLACED | flags.EXCL_UNLINK


@dataclass
class _Use:
    """Of the file, as one watch has seen it."""

    opened: int = 0  # by so many. A change of its time, or one that a shared folder passes on, is made by none.
    is_being_written: bool = False

    def note(self, event: int) -> None:
        if event & REPLACED:
            self.opened = 0
        elif event & flags.OPEN:
            self.opened += 1
        elif event & masks.CLOSE:
            self.opened = max(self.opened - 1, 0)
        is_unfinished = (self.is_being_written or bool(event & flags.MODIFY)) and not event & flags.CLOSE_WRITE
        self.is_being_written = is_unfinished and self.opened > 0


class Writers:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._inotify: INotify | None = None
        self._uses: dict[tuple[int, str], _Use] = {}  # by watch, and the file's name in it
        if sys.platform == "linux":
            with suppress(OSError):  # the user has too many
                self._inotify = INotify()
        self.any_at_work()

    def any_at_work(self) -> bool:
        if self._inotify is None:
            return False
        self._follow_the_path(self._inotify)
        for event in self._inotify.read(timeout=0):
            if event.mask & flags.Q_OVERFLOW:  # a closing may have been missed
                self._uses = {watch: _Use() for watch in self._uses}
            elif use := self._uses.get((event.wd, event.name)):
                use.note(event.mask)
        return any(use.is_being_written for use in self._uses.values())

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _follow_the_path(self, inotify: INotify) -> None:
        """Only its folder sees a new file from the start, and only the file itself sees writes from another mount."""
        real, watches = Path(os.path.realpath(self._path)), []
        for watched, name in ((real.parent, real.name), (real, "")):
            with suppress(OSError):  # it is missing just now, or may not be listed
                watches.append((inotify.add_watch(watched, WATCHED), name))
        self._uses = {watch: self._uses.get(watch) or _Use() for watch in watches}
