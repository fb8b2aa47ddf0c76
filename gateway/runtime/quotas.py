"""Keys' quotas: counting each request's tokens, and refusing a key that has spent its own."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from gateway.cluster.local import Ledger
from gateway.config.expiry import in_words
from gateway.config.models import Key, Quota
from gateway.domain import Refusal
from gateway.telemetry.history.usage import hour_of
from gateway.telemetry.record import Record

RECALL_PATIENCE = 10  # seconds that a request waits for the past to be read, after a start


def period_of(per: str, now: float) -> tuple[datetime, datetime]:
    """The start and the end of the hour, day or month that `now` is in."""
    hour = datetime.fromtimestamp(hour_of(now), UTC)
    if per == "hour":
        return hour, hour + timedelta(hours=1)
    day = hour.replace(hour=0)
    if per == "day":
        return day, day + timedelta(days=1)
    month = day.replace(day=1)
    return month, (month + timedelta(days=31)).replace(day=1)


class Quotas:
    """`recalled` is set once the ledger's spending has what was used before this process began."""

    def __init__(self, ledger: Ledger, origin: str, recalled: asyncio.Event) -> None:
        self._ledger = ledger
        self._origin = origin
        self._recalled = recalled

    async def until_recalled(self) -> None:
        if not self._recalled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._recalled.wait(), RECALL_PATIENCE)

    def standing(self, name: str, quota: Quota) -> tuple[int, datetime]:
        """The tokens spent in this period, and its end."""
        start, end = period_of(quota.per, time.time())
        return self._ledger.spending.between(name, start.timestamp(), end.timestamp()), end

    def charge(self, name: str, tokens: int, at: float, urgent: bool) -> None:
        """Other replicas are told at once if it is `urgent`, and otherwise learn it from the usage rows."""
        spent = self._ledger.spending.add(name, self._origin, hour_of(at), tokens)
        if urgent:
            self._ledger.tell_spent(spent)

    def status(self, keys: Mapping[str, Key]) -> list[dict[str, Any]]:
        rows = []
        for name, key in keys.items():
            if quota := key.quota:
                spent, end = self.standing(name, quota)
                row = {"key": name, **quota.model_dump(), "spent": spent, "renews": end.timestamp()}
                began = period_of(quota.per, time.time())[0].timestamp()
                rows.append(row | {"incomplete": True} if began < self._ledger.spending.short_until else row)
        return rows


class Meter:
    """One request's account with its key. A key with no quota is counted too, as a reload may give it one."""

    def __init__(self, quotas: Quotas, name: str, quota: Quota | None, record: Record) -> None:
        self._quotas = quotas
        self._name = name
        self._quota = quota
        self._record = record
        self._charged = 0  # tokens

    async def arrive(self) -> None:
        if self._quota:
            await self._quotas.until_recalled()
            self.refuse_if_spent()

    def refuse_if_spent(self) -> None:
        """A request that has been on a lane is let finish."""
        if not self._quota or self._record.attempts:
            return
        spent, end = self._quotas.standing(self._name, self._quota)
        if spent >= self._quota.tokens:
            allowed = f"{self._quota.tokens:,} tokens per {self._quota.per}"
            message = f"The key `{self._name}` has used {spent:,} of its quota of {allowed}."
            raise Refusal(429, "quota_exceeded", f"{message} It renews at {in_words(end)}.")

    def lane_finished(self) -> None:
        """Call it before the answer's lease is released, so that whoever gets the place next knows the cost.

        Not for an earlier step: a request counts in the hour of its first charge, which must be that of its end.
        """
        if self._quota:
            self._charge_up_to(self._record.tokens_so_far())

    def close(self) -> None:
        """Call it once the record is closed."""
        self._charge_up_to(sum(self._record.used_tokens))

    def _charge_up_to(self, tokens: int) -> None:
        if tokens > self._charged:
            # The usage takes its hour from this too, or other replicas could count the request in two hours.
            at = self._record.charged_at = self._record.charged_at or time.time()
            self._quotas.charge(self._name, tokens - self._charged, at, urgent=self._quota is not None)
            self._charged = tokens
