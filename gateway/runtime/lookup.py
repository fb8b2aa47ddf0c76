"""Finds records in the history of every replica, and answers the others when they look in this one's."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gateway.cluster.local import Ledger
from gateway.domain import Refusal
from gateway.runtime.usage_sharing import UsageSharing
from gateway.telemetry.history.keeper import History
from gateway.telemetry.history.query import Filter
from gateway.telemetry.journal import SHOWN_RECORDS, Journal, Unfinished


class Find(Struct, tag="find"):
    name: str  # any of a request's three ids


class FindUnfinished(Struct, tag="unfinished"):
    """It is answered with sightings, and not records."""

    name: str


class Search(Struct, tag="search"):
    wanted: Filter


class ShareUsage(Struct, tag="usage"):
    """Asks a replica to bring its usage in Redis up to date. It answers with no records."""


Question = Find | FindUnfinished | Search | ShareUsage


class Found(NamedTuple):
    lines: list[bytes]  # records, newest first
    complete: bool  # False if Redis or a replica did not answer, or a history lacks some


class _Heading(Struct):
    """What a record is ordered and told apart by."""

    id: str
    time: float
    reply_id: str | None = None


INCOMPLETE = b"null"  # ends the answer of a replica whose history lacks some of what was asked for

_read_question = msgspec.json.Decoder(Question).decode
_read_lines = msgspec.json.Decoder(list[msgspec.Raw]).decode
_read_heading = msgspec.json.Decoder(_Heading).decode


class Lookup:
    def __init__(
        self,
        journal: Journal,
        history: History,
        sharing: UsageSharing,
        ledger: Ledger,
        running: Mapping[str, Unfinished],
    ) -> None:
        self._running = running
        self._journal = journal
        self._history = history
        self._sharing = sharing
        self._ledger = ledger

    async def run(self) -> None:
        if self._ledger.questions:
            await self._ledger.questions.answer(self._answer)

    async def recall_latest(self, started_at: float) -> None:
        """So that status does not begin empty after a restart. Status tells of a history that cannot be read."""
        wanted = Filter(until=started_at, limit=SHOWN_RECORDS)
        with suppress(Refusal):
            self._journal.follow_on_from(await self._history.ask(lambda database: database.search(wanted)))

    async def find(self, name: str) -> bytes | None:
        """By the gateway's id, else the reply's, else the client's. Of several with that id, the newest."""
        try:
            own = (await self._look_here(Find(name))).lines
        except Refusal:
            own = []  # status tells of the trouble
        if own and _read_heading(own[0]).id == name:
            return own[0]

        def rank(line: bytes) -> tuple[bool, bool, float]:
            heading = _read_heading(line)
            return heading.id == name, heading.reply_id == name, heading.time

        return max([*own, *(await self._ask_others(Find(name))).lines], key=rank, default=None)

    async def find_unfinished(self, name: str) -> list[bytes]:
        question = FindUnfinished(name)
        return (await self._look_here(question)).lines + (await self._ask_others(question)).lines

    async def search(self, wanted: Filter) -> Found:
        own, theirs = await asyncio.gather(self._look_here(Search(wanted)), self._ask_others(Search(wanted)))
        lines = _newest_first([*own.lines, *theirs.lines]) if theirs.lines else own.lines
        return Found(lines[: wanted.limit], own.complete and theirs.complete)

    async def gather_usage(self) -> bool:
        """Brings the others' latest usage into the history. False if Redis or a replica did not answer."""
        theirs = await self._ask_others(ShareUsage())
        await self._sharing.share_now()
        return theirs.complete

    async def _ask_others(self, question: Question) -> Found:
        if not (self._ledger.questions and self._ledger.connected):
            return Found([], complete=self._ledger.connected)
        answers = await self._ledger.questions.ask(msgspec.json.encode(question))
        lines = [bytes(line) for answer in answers.given for line in _read_lines(answer)]
        return Found([line for line in lines if line != INCOMPLETE], answers.complete and INCOMPLETE not in lines)

    async def _answer(self, question: str) -> bytes | None:
        try:
            lines, complete = await self._look_here(_read_question(question))
        except (ValueError, Refusal):  # a later release's question, or a history that cannot be read
            return None
        return msgspec.json.encode([msgspec.Raw(line) for line in (lines if complete else [*lines, INCOMPLETE])])

    async def _look_here(self, question: Question) -> Found:
        self._journal.flush()
        match question:
            case Find(name):
                line = self._journal.find(name) or await self._history.ask(lambda database: database.find(name))
                return Found([line] if line else [], complete=True)
            case FindUnfinished(name):
                sightings = [each.sighting() for each in self._running.values() if each.has_id(name)]
                return Found(list(map(msgspec.json.encode, sightings)), complete=True)
            case Search(wanted):
                answer = await self._history.ask_about(
                    lambda database: database.search(wanted), lambda gaps, found: gaps.in_search(wanted, found)
                )
                return Found(*answer)
            case ShareUsage():
                await self._sharing.share_now()
                return Found([], complete=True)


def _newest_first(lines: Iterable[bytes]) -> list[bytes]:
    """Each once, though two replicas on one state folder both have it."""
    by_order = {(heading.time, heading.id): line for line in lines for heading in [_read_heading(line)]}
    return [by_order[order] for order in sorted(by_order, reverse=True)]
