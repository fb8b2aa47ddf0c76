"""The ledger of several replicas. Each decides on its mirror, and Redis only refuses a claim that missed an admission.

All that a replica has to say travels in one exchange at a time, so Redis sees its changes in order. A request causes
two, for its claim and its release. Its progress rides with those and with renewals, unless another replica waits.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from redis.asyncio import Redis
from tenacity import AsyncRetrying, retry_if_exception_type, wait_fixed

from gateway.cluster import rights, wire
from gateway.cluster.alerts import AlertBoard
from gateway.cluster.link import PATIENCE, TROUBLE, Answer, Link, connect
from gateway.cluster.local import Capacities, Ledger, Replica
from gateway.cluster.mirror import Mirror
from gateway.cluster.names import DEFAULT_NAMES, Kept, Names
from gateway.cluster.outage import Outage
from gateway.cluster.outbox import Claim, Outbox
from gateway.cluster.questions import Questions
from gateway.cluster.secret import PROMPT_SECRET, Keyring
from gateway.cluster.spending import Spent
from gateway.cluster.usage import UsageBoard
from gateway.core.fleet.lease import Lease
from gateway.core.messages import Replicas
from gateway.domain import CacheChange, Wants

__all__ = ["RedisLedger", "connect"]

log = logging.getLogger("pacelane")

LEASE_LIFE = 5  # seconds after a replica's last exchange
RENEW, NEWS, WANTS = 1, 0.05, 0.01  # seconds: between renewals; between reports of progress; for wants to find a ride
EARLY = 0.002  # seconds by which a timer may ring before its time
RETRY = 0.25  # seconds between attempts to connect
NOTICED_IN = RENEW + PATIENCE  # seconds by which every replica has found that Redis does not answer
SETTLING = 1.5  # seconds that the others get to register again, since they renew or retry within a second
INSIST_AFTER = 3  # claims lost in a row


class RedisLedger(Ledger):
    kind = "redis"

    def __init__(
        self, client: Redis, expected_replicas: int | None, refuse: bool, names: Names = DEFAULT_NAMES
    ) -> None:
        super().__init__()
        self.connected = False
        self._expected = expected_replicas
        self._refuse = refuse
        self._replica = secrets.token_hex(6)
        self._keyring = Keyring(self._replica, PROMPT_SECRET)
        self._link, self._outbox = Link(client, names), Outbox(self._replica)
        self._mirror = Mirror(self.drained, self.spending, self._replica, self._keyring)
        self.usage, self.questions = UsageBoard(client, names), Questions(client, names, self._replica)
        self.alerts = AlertBoard(client, names)
        self._outage = Outage(self._replica, expected_replicas, self._capacities, self._announce)
        self._gateway: Replica | None = None  # while it runs
        self._number = 0  # of its latest exchange
        self._lost = 0  # claims in a row
        self._tried = asyncio.Event()  # the first attempt to connect has ended
        self._claiming = True  # claims wait for an answer, as they do during that attempt
        self._sharing = True  # the mirror may lack other replicas' leases
        self._trouble = ""  # why Redis was last given up on, until it is back
        self._renewed = self._reported = 0.0
        self._settled = 0.0  # when all that live will have registered; 0 once that has been seen
        self._news = False  # a stream has progressed since the last report
        self._behind = self._reread = False  # the mirror needs the changes that it missed, or everything
        self._next_told = asyncio.Event()  # set when the next exchange has ended, or never will
        self._told: asyncio.Event | None = None  # that of the exchange with the latest release
        self._due = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = float("inf")
        self._loop = asyncio.get_running_loop()

    def claim(self, lease: Lease, scopes: Sequence[str]) -> None:
        if self._claiming:
            self._outbox.claims[lease] = Claim(scopes, self._mirror.seen, self._loop.create_future())
            self._due.set()
        else:
            self._outbox.own[lease] = None

    async def confirm(self, lease: Lease) -> bool:
        if claim := self._outbox.claims.get(lease):
            if not await claim.granted:
                return False
            del self._outbox.claims[lease]
        return True

    def release(self, lease: Lease) -> None:
        if self._outbox.release(lease):
            self._told = self._next_told
            self._due.set()

    async def flush(self) -> None:
        if self.connected and self.shared and (told := self._told):
            await told.wait()

    def drain(self, lanes: set[str], drained: bool) -> None:
        self._outbox.drain(lanes, drained, heard=self.connected)
        self._due.set()
        super().drain(lanes, drained)

    def news(self) -> Replicas:
        admitted, cache_changes = self._mirror.take_events()
        leases, wants = dict(self._mirror.leases), self._mirror.all_wants()
        allowances = self._outage.allowances(leases.values())
        return Replicas(leases, wants, admitted, cache_changes, frozenset(self.drained), self.sharers, allowances)

    @property
    def sharers(self) -> int | None:
        if not (self._sharing and self._tried.is_set()):
            return None
        return 0 if self._refuse and not self.connected else self._replicas

    def tell_spent(self, spent: Spent) -> None:
        self._outbox.note_spent(spent)
        self._due.set()

    def wants_changed(self) -> None:
        self._exchange_at(time.monotonic() + WANTS)

    def progressed(self) -> None:
        self._news = True

    def cache_changed(self, change: CacheChange) -> None:
        if self.shared:
            self._outbox.cache_changes.append(change)  # it rides with the claim or the release

    @property
    def shared(self) -> bool:
        return bool(self._mirror.replicas)

    def keep(self, kind: Kept, name: str, value: bytes) -> None:
        self._outbox.keep(kind, name, value)
        if self._outbox.full:
            self._due.set()

    async def fetch(self, kind: Kept, name: str) -> bytes | None:
        await self._tried.wait()
        with suppress(*TROUBLE):
            if self.connected:
                return await self._link.fetch(kind, name)
        return None

    async def run(self, replica: Replica) -> None:
        self._gateway = replica
        retrying = AsyncRetrying(retry=retry_if_exception_type(Exception), wait=wait_fixed(RETRY))
        try:
            await retrying(self._stay_connected)
        finally:
            self._gateway = None
            self._outage.end()

    @property
    def _replicas(self) -> int:
        return self._expected or len(self._mirror.replicas) + 1

    @property
    def _awaited(self) -> bool:
        """Whether another replica has a waiter, which this one's progress might let in."""
        return bool(self._mirror.wants and self._outbox.own)

    async def _stay_connected(self) -> None:
        listening = None
        try:
            listening = asyncio.create_task(self._listen(await self._link.open()))
            listening.add_done_callback(lambda _: self._due.set())
            await self._register()
            while not listening.done():
                self._exchange_at(min(self._renewed + RENEW, self._settled or float("inf")))
                if self._awaited:
                    self._exchange_at(self._reported + NEWS)
                await self._due.wait()
                self._due.clear()
                if not await self._exchange():
                    await self._register()
            listening.result()
        except Exception as error:  # whatever it is, requests must not wait for an answer that will never come
            self._disconnect(error)
            raise
        except asyncio.CancelledError:
            with suppress(*TROUBLE):
                if self.connected:
                    await self._exchange(leave=True)
            raise
        finally:
            if listening:
                listening.cancel()
                await asyncio.gather(listening, return_exceptions=True)
            with suppress(*TROUBLE):
                await self._link.close()

    async def _listen(self, changes: AsyncIterator[str]) -> None:
        async for change in changes:
            if not self._mirror.follow(change):
                self._behind = True
                self._due.set()
            if self._mirror.changed:
                self._announce()
            if self._outbox.owes_offer(self._keyring):
                self._due.set()
            if self._awaited:
                self._exchange_at(self._reported + NEWS)
        raise ConnectionError("its subscription has ended")

    async def _register(self) -> None:
        """Tells Redis everything, as after a start, an outage or a flush."""
        self._outbox.start_again()
        self._settled, self._renewed = time.monotonic() + SETTLING, 0
        self._claiming = True
        await self._exchange(register=True)
        self._outbox.refuse_claims()  # they were decided on a mirror that was out of date
        if not self.connected:
            log.info("sharing the ledger through Redis, with %d other replicas", len(self._mirror.replicas))
        self.connected, self._trouble = True, ""
        self._outage.reconnected()
        self._tried.set()
        self._announce()

    async def _exchange(self, register: bool = False, leave: bool = False) -> bool:
        """Says what there is to say, if anything. Returns whether Redis still knows this replica."""
        now, mirror, outbox = time.monotonic(), self._mirror, self._outbox
        renew, settled = now + EARLY >= self._renewed + RENEW, 0 < self._settled <= now + EARLY
        claims = {} if register else outbox.open_claims(self._link.offset)
        if settled:
            outbox.repeat_unheard()
        outbox.note_wants(self._gateway.wants() if self._gateway else Wants(), self._link.offset)
        outbox.note_caches(self._keyring)
        needed = any((renew, settled, leave, claims, outbox.changes, outbox.full, self._behind, self._reread))
        if renew or (now + EARLY >= self._reported + NEWS and (self._awaited or (needed and self._news))):
            outbox.note_progress(self._link.offset, reserves=self._awaited, everything=renew)
            self._reported, self._news = now, False
        if not (needed or outbox.changes):
            return True
        self._number += 1
        ask = {
            "replica": self._replica, "number": self._number, "epoch": mirror.epoch, "seen": mirror.seen,
            "life": LEASE_LIFE * 1000, "changes": (changes := outbox.changes), "claims": list(claims.values()),
            "keep": outbox.take_kept(), "insist": self._lost >= INSIST_AFTER,
            "register": register, "renew": renew, "reread": self._reread or settled, "leave": leave,
        }  # fmt: skip
        outbox.changes, self._behind, self._reread, answer = {}, False, False, None
        told, self._next_told = self._next_told, asyncio.Event()
        try:
            answer = await self._link.exchange(ask)
        finally:
            told.set()
            if not (answer and answer.known):
                outbox.changes = changes | outbox.changes
        self._renewed = now if renew else self._renewed
        self._settled = 0 if settled else self._settled
        self._catch_up(answer)
        for lease, stands in zip(claims, answer.granted, strict=False):
            self._lost = 0 if stands else self._lost + 1
            outbox.answer(lease, bool(stands))
        if mirror.changed:
            self._announce()
        if outbox.full or outbox.owes_offer(self._keyring) or self._behind or self._reread:
            self._due.set()
        return answer.known

    def _catch_up(self, answer: Answer) -> None:
        mirror, outbox = self._mirror, self._outbox
        if mirror.offset != self._link.offset:  # every time that has crossed between the clocks is now off
            mirror.offset, self._reread, outbox.own = self._link.offset, answer.state is None, dict.fromkeys(outbox.own)
        if answer.state is None:
            self._reread |= not all(map(mirror.follow, answer.missed))
            return
        if answer.epoch != mirror.epoch:  # Redis has lost its data, and only the replicas know what was drained
            outbox.changes = wire.write_drains(self.drained, True) | outbox.changes
        if not answer.known:
            self._settled = time.monotonic() + SETTLING
        self._behind |= answer.number < mirror.seen  # the channel has already brought something newer
        mirror.replace(answer.epoch, answer.number, answer.state | outbox.drains, keep_absent=bool(self._settled))
        # After an outage, a replica that Redis lists may not have told it yet what it admitted meanwhile.
        everyone = not self._trouble and sum(field.endswith(" here") for field in answer.state) >= self._replicas
        if self._sharing and (everyone or not self._settled):
            self._sharing = False
            self._announce()
        if not self._settled:
            self._outage.end()

    def _disconnect(self, error: Exception) -> None:
        trouble = str(error) or "no answer"
        if trouble != self._trouble:
            action = "refusing requests" if self._refuse else "serving this replica's share of each lane"
            if rights.is_refusal(error):
                log.warning("the Redis user lacks a right to share leases (%s); %s; %s", trouble, action, rights.ADVICE)
            else:
                unexpected = not isinstance(error, TROUBLE)
                log.warning("Redis cannot be reached (%s); %s", trouble, action, exc_info=unexpected)
        was_connected, was_first_try = self.connected, not self._tried.is_set()
        self.connected, self._claiming, self._sharing, self._trouble = False, False, True, trouble
        self._tried.set()
        self._next_told.set()
        self._next_told = asyncio.Event()
        self._outbox.refuse_claims()
        if was_connected:
            self._outage.begin(self._mirror.replicas, self._outbox.leases(), self._mirror.leases, NOTICED_IN)
        elif was_first_try:
            self._outage.begin_as_newcomer()
        self._outbox.start_again()
        self._mirror.clear()
        self._announce()

    def _capacities(self) -> Capacities:
        return self._gateway.capacities() if self._gateway else {}

    def _announce(self) -> None:
        if self._gateway:
            self._gateway.hear_replicas()

    def _exchange_at(self, when: float) -> None:
        """Or sooner. Only the earliest time is kept, so the loop asks again for later ones."""
        if when < self._timer_at:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_at = self._loop.call_at(when, self._ring), when

    def _ring(self) -> None:
        self._timer, self._timer_at = None, float("inf")
        self._due.set()
