"""Looks at the gateway every few seconds, and hands its news to the webhook. No request waits for any of it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from gateway.alerts import wording
from gateway.alerts.lanes import LaneWatch
from gateway.alerts.memory import Memory
from gateway.alerts.news import Told
from gateway.alerts.promises import PromiseWatch
from gateway.alerts.webhook import Undelivered, Webhook
from gateway.alerts.wording import Alert
from gateway.domain import Refusal
from gateway.jobs.desk import Desk
from gateway.runtime.driver import Driver
from gateway.runtime.quotas import Quotas
from gateway.telemetry.record import Record

log = logging.getLogger("pacelane")

LOOK_EVERY = 2  # seconds
LONGEST_LOOK = 10  # seconds that one look stands for; more has passed only if this process stood still
JOBS_GAP = 300  # seconds between alerts about jobs, which gather meanwhile
JOBS_LAG = 5  # seconds by which a job's end may be stored after its time
OLDEST_JOB = 86400  # seconds after which its end is no news
STORE_PATIENCE = 2  # seconds
CATCH_UP_EVERY = 300  # seconds between tries to tell a receiver that it has missed alerts
CLOSING_SECONDS = 2


class Alerts:
    def __init__(self, driver: Driver, quotas: Quotas, jobs: Desk, state_dir: Path | None) -> None:
        self.webhook = Webhook(driver.fleet.config.alerts)
        self._driver, self._fleet, self._quotas, self._jobs = driver, driver.fleet, quotas, jobs
        self._memory = Memory(driver.ledger.alerts, state_dir)
        self._lanes, self._promises = LaneWatch(driver.fleet), PromiseWatch()
        self._watched_since = time.time()
        self._looking: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._driver.spawn(self.webhook.run())
        self._looking = self._driver.spawn(self._keep_looking())

    def stop(self) -> None:
        """The engines may well be stopping with the gateway."""
        if self._looking:
            self._looking.cancel()

    async def close(self) -> None:
        self.stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(self.webhook.idle.wait(), CLOSING_SECONDS)

    def note(self, record: Record) -> None:
        if self.webhook.settings.webhook and record.route in self._fleet.routes:
            self._promises.add(record.route, record)

    async def send_test(self) -> Alert:
        """Raises a Refusal unless the receiver has taken it."""
        if not self.webhook.settings.webhook:
            raise Refusal(409, "alerts_disabled", "Alerts are off. Set `alerts.webhook` in routes.yaml.")
        try:
            await self.webhook.post(alert := wording.test())
        except Undelivered as error:
            raise Refusal(424, "alert_undelivered", f"The alert was not delivered: {error}.") from None
        return alert

    async def _keep_looking(self) -> None:
        await self._memory.load()
        await self._driver.ready.wait()
        looked_at = time.monotonic()
        while True:
            before, looked_at = looked_at, time.monotonic()
            if not self.webhook.settings.webhook or looked_at - before > LONGEST_LOOK:
                self._watched_since = time.time()
            try:
                if self.webhook.settings.webhook:
                    await self._look(min(looked_at - before, LONGEST_LOOK))
            except Exception:  # if looking ended here, silence would pass for good news
                log.exception("alerts could not be worked out")
            await asyncio.sleep(LOOK_EVERY)

    async def _look(self, elapsed: float) -> None:
        told, now = await self._memory.draft(), time.time()
        is_first = not told.changed_at
        news = {
            "lanes": list(self._lane_news(told, elapsed, now)),
            "promises": list(self._promise_news(told, now)),
            "quotas": list(self._quota_news(told, now)),
            "jobs": await self._job_news(told, now),
        }
        if not await self._memory.commit(told):
            return
        for topic in dict.fromkeys(self.webhook.settings.about):
            for alert in news[topic]:
                self.webhook.send(alert)
        self._catch_up(told, now)
        if is_first or any(news.values()):
            await self._memory.save()

    def _lane_news(self, told: Told, elapsed: float, now: float) -> Iterator[Alert]:
        down = told.lanes.begin(self._lanes.look(elapsed, told.lanes.lasting()), now)
        over = told.lanes.end(self._watched_since, now)
        if back := [name for name in over if self._lanes.meant_by(name)]:
            yield wording.lanes_up(back)
        if removed := [name for name in over if name not in back]:
            yield wording.lanes_removed(removed)
        if down:
            yield wording.lanes_down(down)

    def _promise_news(self, told: Told, now: float) -> Iterator[Alert]:
        if missed := told.promises.begin(self._promises.look(), now):
            yield wording.promises_missed(missed)
        if kept := told.promises.end(self._watched_since, now):
            yield wording.promises_kept(kept)

    def _quota_news(self, told: Told, now: float) -> Iterator[Alert]:
        spent = [each for each in self._quotas.status(self._fleet.config.keys) if each["spent"] >= each["tokens"]]
        if new := told.quotas.add(spent, now):
            yield wording.quotas_spent(new)

    async def _job_news(self, told: Told, now: float) -> list[Alert]:
        """The store is asked, since a job may end on any replica, and in several ways."""
        told.jobs_until = told.jobs_until or self._watched_since
        if now < told.jobs_told_at + JOBS_GAP:
            return []
        after, until = max(told.jobs_until, now - OLDEST_JOB), now - JOBS_LAG
        try:
            async with asyncio.timeout(STORE_PATIENCE):
                ended = await self._jobs.ended_between(after, until, wording.MOST_LISTED)
        except (Refusal, TimeoutError):
            return []  # they are told once the store is back
        if not ended.total:
            return []
        told.jobs_until, told.jobs_told_at = until, now
        return [wording.jobs_ended(ended)]

    def _catch_up(self, told: Told, now: float) -> None:
        """After a loss, the receiver's last word about a lane may be untrue."""
        webhook = self.webhook
        if webhook.lost and webhook.idle.is_set() and now >= webhook.failed_at + CATCH_UP_EVERY:
            lost, webhook.lost = webhook.lost, 0
            webhook.send(wording.alerts_lost(lost, told.lanes.lasting()))
