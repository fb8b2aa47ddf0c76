"""The connection to Redis: its address, its clock, and how long to wait for it."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import PubSub
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from gateway.cluster.names import Kept, Names

PATIENCE = 0.3  # seconds for an exchange, after which Redis counts as gone
LAST_LOOK = 0.05  # the end of those, waited apart, so that a pause of this process is not blamed on Redis
CONNECTING = 2  # seconds for a new connection, with its TLS handshake and login
CLOCK_SLACK = 0.002  # seconds
TROUBLE = (RedisError, OSError)


def connect(url: str, password: str | None) -> Redis:
    """Raises ValueError for a bad URL, in words that repeat no part of a password. Nothing is sent yet."""
    try:
        address = urlsplit(url)
        address.port  # noqa: B018
    except ValueError:
        raise ValueError("its host or port cannot be read; if it has a password, percent-encode that") from None
    if address.scheme in ("redis", "rediss") and not re.fullmatch(r"/?[0-9]*", address.path):
        raise ValueError("its path must be the number of a database, as in redis://host:6379/0")
    client: Redis = Redis.from_url(
        url, password=password or None, decode_responses=True, encoding_errors="replace", protocol=2,
        retry=Retry(NoBackoff(), 0), socket_connect_timeout=CONNECTING, socket_timeout=None, socket_keepalive=True,
    )  # fmt: skip
    for option in ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile"):
        if (path := client.connection_pool.connection_kwargs.get(option)) and not os.access(path, os.R_OK):
            raise ValueError(f"its {option} file, {path}, cannot be read")
    try:
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, RedisError) as error:
        raise ValueError(f"it has an option that is not known: {error}") from None
    return client


def database_of(client: Redis) -> int:
    return int(client.connection_pool.connection_kwargs.get("db", 0))


class Answer(NamedTuple):
    """What exchange.lua returns."""

    epoch: str
    number: int  # of the latest change
    known: bool  # if not, nothing was applied, and the replica must register again
    granted: list[int]  # for each claim
    missed: list[str]  # changes since the last that the replica had seen
    state: dict[str, str] | None  # everything, where changes would not do


class Link:
    def __init__(self, client: Redis, names: Names) -> None:
        self.offset = 0.0  # Redis's clock less this process's
        self._client = client
        self._names = names
        self._script = client.register_script(files("gateway.cluster").joinpath("exchange.lua").read_text())
        self._channel = names.changes_channel(database_of(client))
        self._subscription: PubSub | None = None

    async def open(self) -> AsyncIterator[str]:
        """Returns the changes that Redis announces from now on."""
        self._subscription = subscription = self._client.pubsub(ignore_subscribe_messages=True)
        async with asyncio.timeout(CONNECTING):
            await subscription.subscribe(self._channel)
            began = time.monotonic()
            self._set_clock(*await self._client.time(), began)
        return (message["data"] async for message in subscription.listen())

    async def close(self) -> None:
        """Drops every connection, since any may be half dead. The link can be opened again."""
        subscription, self._subscription = self._subscription, None
        try:
            await self._client.connection_pool.disconnect()
        finally:
            if subscription:
                await subscription.aclose()

    async def exchange(self, ask: dict[str, Any]) -> Answer:
        began = time.monotonic()
        argument = msgspec.json.encode(ask | {"channel": self._channel})
        call = asyncio.ensure_future(self._script(self._names.ledger_keys, [argument]))
        try:
            for seconds in (PATIENCE - LAST_LOOK, LAST_LOOK):
                if (await asyncio.wait([call], timeout=seconds))[0]:
                    break
            else:
                raise TimeoutError(f"no answer in {PATIENCE} s")
        finally:
            call.cancel()
        seconds, micros, epoch, number, known, granted, missed, pairs = call.result()
        self._set_clock(seconds, micros, began)
        state = None if pairs is None else dict(zip(pairs[::2], pairs[1::2], strict=True))
        return Answer(epoch, number, bool(known), granted, missed, state)

    async def fetch(self, kind: Kept, name: str) -> bytes | None:
        async with asyncio.timeout(CONNECTING):
            value = await self._client.hget(self._names.kept(kind), name)
        return str(value).encode() if value else None

    def _set_clock(self, seconds: float | str, micros: float | str, began: float) -> None:
        """The offset stays put within its error, so that two replicas agree on which waiter came first."""
        ended, remote = time.monotonic(), int(seconds) + int(micros) / 1e6
        if not remote - ended - CLOCK_SLACK <= self.offset <= remote - began + CLOCK_SLACK:
            self.offset = remote - (began + ended) / 2
