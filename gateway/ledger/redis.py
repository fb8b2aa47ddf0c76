"""The ledger of several replicas. Each decides on its mirror, and Redis only refuses a claim that missed an admission.

All that a replica has to say travels in one exchange at a time, so Redis sees its changes in order.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.resources import files
from typing import Any, NamedTuple

import msgspec
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from gateway.domain import Hold, Lease
from gateway.ledger import wire
from gateway.ledger.local import Kept, Ledger
from gateway.ledger.mirror import Mirror

log = logging.getLogger("pacelane")

LEASE_LIFE = 5  # seconds after a replica's last exchange
PATIENCE = 0.3  # seconds for an exchange, after which Redis counts as gone
CONNECTING = 2  # seconds for the first exchange, with its TLS handshake and login
RENEW, NEWS, HOLDS = 1, 0.05, 0.01  # seconds: between renewals; for progress to gather; for holds to find a ride
SETTLING = 1.5  # seconds that the others get to register again, since they retry every second
INSIST_AFTER = 3  # claims lost in a row
TROUBLE = (RedisError, OSError)


def connect(url: str, password: str | None) -> Redis:
    """Raises ValueError for a bad URL. Nothing is sent yet."""
    client: Redis = Redis.from_url(
        url, password=password or None, decode_responses=True, protocol=2, retry=Retry(NoBackoff(), 0),
        socket_connect_timeout=CONNECTING, socket_timeout=None, socket_keepalive=True,
    )  # fmt: skip
    try:
        client.connection_pool.make_connection()  # type: ignore[no-untyped-call]
    except (TypeError, RedisError) as error:
        raise ValueError(f"it has an option that is not known: {error}") from None
    return client


class Claim(NamedTuple):
    scopes: Sequence[str]
    seen: int
    granted: asyncio.Future[bool]


class RedisLedger(Ledger):
    kind = "redis"

    def __init__(self, client: Redis, expected_replicas: int | None, refuse: bool) -> None:
        super().__init__()
        self.connected = False
        self._client = client
        self._script = client.register_script(files("gateway.ledger").joinpath("exchange.lua").read_text())
        # Channels span databases, so the name holds the database's number.
        self._channel = f"{wire.PREFIX}{client.connection_pool.connection_kwargs.get('db', 0)}"
        self._expected = expected_replicas
        self._refuse = refuse
        self._replica = secrets.token_hex(6)
        self._mirror = Mirror(self, self._replica)
        self._number = 0
        self._own: dict[
            Lease, tuple[float | None, float] | None
        ] = {}  # the leases that stand -> their progress as Redis has it
        self._claims: dict[Lease, Claim] = {}  # until `confirm` has its answer
        self._changes: dict[str, str] = {}
        self._keep: deque[tuple[int, str, str]] = deque(maxlen=2000)
        self._holds: Callable[[float], list[Hold]] = lambda now: []
        self._published = ""
        self._lost = 0
        self._renewed = self._settled = 0.0
        self._sharing, self._reread = True, False
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._urgent = False  # an exchange is needed even with nothing to say
        self._loop = asyncio.get_running_loop()
        self._trouble = ""

    def claim(self, lease: Lease, scopes: Sequence[str]) -> None:
        self.add(lease)
        if self.connected:
            self._claims[lease] = Claim(scopes, self._mirror.seen, self._loop.create_future())
            self._due.set()
        else:
            self._own[lease] = None

    async def confirm(self, lease: Lease) -> bool:
        if claim := self._claims.get(lease):
            if not await claim.granted:
                return False
            del self._claims[lease]
        return True

    def release(self, lease: Lease) -> None:
        self.remove(lease)
        claim = self._claims.pop(lease, None)
        refused = claim and claim.granted.done() and not claim.granted.cancelled() and not claim.granted.result()
        self._own.pop(lease, None)
        if self.connected and not refused:
            self._changes[self._field(lease)] = ""
            self._due.set()

    async def drain(self, lanes: set[str], drained: bool) -> None:
        self._changes |= {f"{wire.EVERYONE} drain {lane}": "1" * drained for lane in lanes}
        self._due.set()
        await super().drain(lanes, drained)

    def share(self, slots: int) -> int | None:
        if not self._sharing:
            return None
        replicas = self._expected or len(self._mirror.replicas) + 1
        return 0 if self._refuse and not self.connected else max(slots // replicas, 1)

    def publish(self, holds: Callable[[float], list[Hold]]) -> None:
        self._holds = holds
        self._exchange_in(HOLDS)

    def progressed(self) -> None:
        if self._mirror.holds or self._mirror.leases:
            self._exchange_in(NEWS)

    @property
    def shared(self) -> bool:
        return bool(self._mirror.replicas)

    def keep(self, kind: Kept, name: str, value: bytes) -> None:
        self._keep.append((kind, name, value.decode()))

    async def fetch(self, kind: Kept, name: str) -> bytes | None:
        with suppress(*TROUBLE):
            if self.connected:
                async with asyncio.timeout(CONNECTING):
                    value = await self._client.hget(wire.PREFIX + kind.name.lower(), name)
                return str(value).encode() if value else None
        return None

    async def run(self) -> None:
        try:
            retrying = AsyncRetrying(retry=retry_if_exception_type(TROUBLE), wait=wait_fixed(RENEW))
            await retrying(self._stay_connected)
        finally:
            with suppress(*TROUBLE):
                if self.connected:
                    await self._exchange(leave=True)
            await self._client.aclose()

    async def _stay_connected(self) -> None:
        channel = self._client.pubsub(ignore_subscribe_messages=True)
        listening = None
        try:
            async with asyncio.timeout(CONNECTING):
                await channel.subscribe(self._channel)
            listening = asyncio.create_task(self._listen(channel))
            await self._register()
            while not listening.done():
                self._exchange_in(self._renewed + RENEW - time.monotonic())
                await self._due.wait()
                self._due.clear()
                if not await self._exchange():
                    await self._register()
            listening.result()
        except TROUBLE as error:
            self._disconnect(error)
            await self._client.connection_pool.disconnect()
            raise
        finally:
            if listening:
                listening.cancel()
                await asyncio.gather(listening, return_exceptions=True)
            await channel.aclose()

    async def _listen(self, channel: Any) -> None:
        async for message in channel.listen():
            with suppress(ValueError):
                if not self._mirror.follow(message["data"]):
                    self._urgent = True
                    self._due.set()
            self._mirror.announce()
            if self._mirror.holds and self._own:
                self._exchange_in(NEWS)

    async def _register(self) -> None:
        """Tells Redis everything, as after a start, an outage or a flush."""
        was_connected = self.connected
        if not was_connected:
            async with asyncio.timeout(CONNECTING):
                began = time.monotonic()
                self._set_clock(*await self._client.time(), began)
        self._refuse_claims()
        self._own, self._published = dict.fromkeys(self._own), ""
        self._changes = {field: value for field, value in self._changes.items() if field.startswith(wire.EVERYONE)}
        self._changes[f"{self._replica} here"] = "1"
        self._settled, self._renewed = time.monotonic() + SETTLING, 0
        self.connected = True  # from here on, claims wait for their answer
        await self._exchange(register=True)
        self._refuse_claims()  # they were decided on a mirror that was out of date
        if self._trouble or not was_connected:
            log.info("sharing the ledger through Redis, with %d other replicas", len(self._mirror.replicas))
        self._trouble = ""
        self._exchange_in(SETTLING)
        self.on_state()

    async def _exchange(self, register: bool = False, leave: bool = False) -> bool:
        """Whether Redis still knows this replica."""
        now, mirror = time.monotonic(), self._mirror
        renew = now >= self._renewed + RENEW - 0.01
        claims = [] if register else [(lease, c) for lease, c in self._claims.items() if not c.granted.done()]
        self._gather_news(now, everything=renew)
        reread = self._reread or 0 < self._settled <= now
        if not (renew or claims or self._changes or self._urgent or reread or leave or len(self._keep) > 500):
            return True
        changes, keep, self._changes, self._urgent, self._reread = self._changes, list(self._keep), {}, False, False
        self._keep.clear()
        self._number += 1
        ask = {
            "replica": self._replica, "number": self._number, "epoch": mirror.epoch, "seen": mirror.seen,
            "channel": self._channel, "life": LEASE_LIFE * 1000, "changes": changes, "keep": keep,
            "claims": [
                {"field": self._field(lease), "value": wire.write_lease(lease, mirror.offset),
                 "scopes": claim.scopes, "seen": claim.seen}
                for lease, claim in claims
            ],
            "register": register, "renew": renew, "reread": reread, "leave": leave,
            "insist": self._lost >= INSIST_AFTER,
        }  # fmt: skip
        known = False
        try:
            seconds, micros, epoch, number, known, granted, missed, state = await self._call(ask)
        finally:
            if not known:
                self._changes = changes | self._changes
        self._set_clock(seconds, micros, now)
        self._renewed = now if renew else self._renewed
        if state is not None:
            self._take_state(epoch, number, dict(zip(state[::2], state[1::2], strict=True)), now)
        for message in missed:
            mirror.follow(message)
        for (lease, claim), stands in zip(claims, granted, strict=False):
            self._lost = 0 if stands else self._lost + 1
            if not claim.granted.done():
                claim.granted.set_result(bool(stands))
            if stands and lease in self._claims:
                self._own[lease] = None
        mirror.announce()
        return bool(known)

    async def _call(self, ask: dict[str, Any]) -> Any:
        call = asyncio.ensure_future(self._script(wire.KEYS, [msgspec.json.encode(ask)]))
        try:
            # In two parts, so that a pause of this process is not blamed on Redis.
            for seconds in (PATIENCE - NEWS, NEWS):
                if (await asyncio.wait([call], timeout=seconds))[0]:
                    return call.result()
            raise TimeoutError(f"no answer in {PATIENCE} s")
        finally:
            call.cancel()

    def _take_state(self, epoch: str, number: int, state: dict[str, str], asked_at: float) -> None:
        mirror = self._mirror
        if epoch != mirror.epoch:  # Redis has lost its data, and only the replicas know what was drained
            self._changes = {f"{wire.EVERYONE} drain {lane}": "1" for lane in self.drained} | self._changes
            self._settled = time.monotonic() + SETTLING
        if asked_at >= self._settled:
            self._settled = 0
        known = self._expected or len(mirror.replicas) + 1
        registered = sum(field.endswith(" here") and not field.startswith(wire.EVERYONE) for field in state)
        state |= {field: value for field, value in self._changes.items() if field.startswith(wire.EVERYONE)}
        if epoch == mirror.epoch and number < mirror.seen and not self._settled:
            self._reread = True  # the channel has already brought something newer
            return
        mirror.replace(epoch, number, state, keep_absent=bool(self._settled) and epoch != mirror.epoch)
        if self._sharing and (not self._settled or (registered >= known and not self._trouble)):
            self._sharing = False
            self.on_state()

    def _gather_news(self, now: float, everything: bool) -> None:
        offset, watched = self._mirror.offset, bool(self._mirror.holds or self._mirror.leases)
        for lease, published in self._own.items() if everything or watched else ():
            progress = lease.first_at, lease.counted_at
            # Between renewals, only what lets another replica admit sooner: a first token, or a growing reserve.
            pressing = lease.floor and self._mirror.holds
            if progress != published and (everything or pressing or not published or published[0] != lease.first_at):
                self._own[lease] = progress
                self._changes[self._field(lease)] = wire.write_lease(lease, offset)
        if (holds := wire.write_holds(self._holds(now), offset)) != self._published:
            self._changes[f"{self._replica} holds"] = self._published = holds

    def _set_clock(self, seconds: str | int, micros: str | int, began: float) -> None:
        """The offset stays put within its error, so that two replicas agree on which waiter came first."""
        ended, offset = time.monotonic(), self._mirror.offset
        remote = int(seconds) + int(micros) / 1e6
        if not remote - ended - 0.002 <= offset <= remote - began + 0.002:
            self._mirror.offset, self._reread = remote - (began + ended) / 2, bool(offset)

    def _disconnect(self, error: Exception) -> None:
        if (trouble := str(error) or "no answer") != self._trouble and (self.connected or not self._trouble):
            action = "refusing requests" if self._refuse else "serving this replica's share of each lane"
            log.warning("Redis cannot be reached (%s); %s", trouble, action)
        self.connected, self._sharing, self._trouble = False, True, trouble
        self._refuse_claims()
        self._mirror.clear()
        self.on_state()
        self._mirror.announce()

    def _refuse_claims(self) -> None:
        for claim in self._claims.values():
            if not claim.granted.done():
                claim.granted.set_result(False)

    def _exchange_in(self, seconds: float) -> None:
        when = time.monotonic() + seconds
        if self._timer is None or self._timer.when() > when:
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_at(when, self._ring)

    def _ring(self) -> None:
        self._timer = None
        self._due.set()

    def _field(self, lease: Lease) -> str:
        return f"{self._replica} lease {lease.id}"
