"""Delivers alerts, one at a time and in order. The webhook's address is a secret, so nothing here repeats it."""

import asyncio
import logging
import time
from collections import deque
from typing import Any
from urllib.parse import urlsplit

import msgspec
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from gateway.alerts.wording import Alert
from gateway.config import models
from gateway.engines.connection import Connection
from gateway.engines.faults import Fault

log = logging.getLogger("pacelane")

TIMEOUT = 8  # seconds for one attempt; a command that asks for a test waits 10
ATTEMPTS, FIRST_WAIT = 5, 4  # the waits double, and come to a minute
MOST_WAITING = 50  # alerts, beyond which the oldest is lost
PASSING_STATUSES = (408, 429)  # with those from 500


class Undelivered(Exception):
    """Its message is safe to show."""

    def __init__(self, why: str, may_pass: bool = True) -> None:
        super().__init__(why)
        self.may_pass = may_pass


class Webhook:
    def __init__(self, settings: models.Alerts) -> None:
        self.settings = settings  # each attempt takes the latest
        self.lost = 0  # alerts, since the receiver was last told of a loss
        self.failed_at = 0.0  # when one was last given up on
        self._error: str | None = None  # of the last attempt
        self._delivered = 0
        self._waiting: deque[Alert] = deque(maxlen=MOST_WAITING)
        self._has_work, self.idle = asyncio.Event(), asyncio.Event()
        self.idle.set()

    def configure(self, settings: models.Alerts) -> None:
        if settings != self.settings:
            self.settings, self._error, self.failed_at = settings, None, 0
        if not settings.webhook:
            self._waiting.clear()
            self.lost = 0

    def status(self) -> dict[str, Any]:
        counts = {"delivered": self._delivered, "waiting": len(self._waiting), "lost": self.lost}
        return {"enabled": bool(self.settings.webhook), **counts, "error": self._error}

    def send(self, alert: Alert) -> None:
        if len(self._waiting) == MOST_WAITING:
            self._count_as_lost(self._waiting[0])
        self._waiting.append(alert)
        self._has_work.set()
        self.idle.clear()

    async def run(self) -> None:
        while await self._has_work.wait():
            while self._waiting:
                await self._deliver(self._waiting.popleft())
            self._has_work.clear()
            self.idle.set()

    async def post(self, alert: Alert) -> None:
        """One attempt. Raises Undelivered."""
        if not self.settings.webhook:
            return
        try:
            await _post(self.settings.webhook.get_secret_value(), self.settings.ca_file, msgspec.json.encode(alert))
        except Undelivered as error:
            self._error = str(error)
            raise
        self._error = None
        self._delivered += 1

    async def _deliver(self, alert: Alert) -> None:
        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: isinstance(error, Undelivered) and error.may_pass),
            stop=stop_after_attempt(ATTEMPTS),
            wait=wait_exponential(FIRST_WAIT),
            reraise=True,
        )
        try:
            await retrying(self.post, alert)
        except Undelivered as error:
            log.warning("the alert %s was not delivered: %s", alert["event"], error)
            self.failed_at = time.time()
            self._count_as_lost(alert)

    def _count_as_lost(self, alert: Alert) -> None:
        self.lost += alert["count"] if alert["event"] == "alerts_lost" else 1


async def _post(url: str, ca_file: str | None, body: bytes) -> None:
    try:
        await _exchange(Connection(url, ca_file=ca_file, timeout=TIMEOUT), body)
    except Fault as fault:
        if not fault.status:  # an error of TLS may name the host
            raise Undelivered(fault.summary.replace(f"'{urlsplit(url).hostname}'", "its host")) from None
        if not 200 <= fault.status < 300:
            may_pass = fault.status >= 500 or fault.status in PASSING_STATUSES
            raise Undelivered(f"the receiver answered {fault.status}", may_pass) from None
    except TimeoutError:
        raise Undelivered(f"the receiver did not answer in {TIMEOUT} s") from None
    except Exception as error:  # its words, and its traceback, may hold the address
        raise Undelivered(f"the request failed with {type(error).__name__}") from None


async def _exchange(connection: Connection, body: bytes) -> None:
    try:
        async with asyncio.timeout(TIMEOUT):
            reply = await connection.open("", body)
            await reply.close()
    finally:
        await connection.close()
