"""What the hardware could have done, from the scenario's true speeds and the engines' notes.

Each answer errs on the gateway's side: "able" means able beyond doubt, and "pausable" pausable beyond doubt.
"""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf

from tests.simulation.scenario import ADMIN_ACTIONS, PREFILL_CHUNK

HEADROOM = 1.15  # times a floor, at which a lane reaches it whatever margins the gateway keeps
FLOOR_TOKENS = 16  # a shorter reply has no floor, and teaches no speed
# Seconds after a mishap by which the gateway must use the lane as before (docs/failures.md).
RECOVERY = 21  # a breaker is open for up to 15, and a health probe comes every 5
RECOVERY_FROM_BUSY = 31
RECOVERY_FROM_ADMIN = 1
REQUESTS_TO_RELEARN = 3  # after a lane's speed has changed (docs/speed.md)
# Twice the promised tenth is as much as a crowded-out priority may take from a higher one.
LARGEST_SHARE = 0.2
SLOWEST_REPAYMENT = 0.5  # seconds of debt that a second on a lane pays
LEAST_TURN, MOST_OWED = 0.25, 10  # seconds


@dataclass(frozen=True)
class Window:
    """The time in which a mishap may excuse the gateway, on some lanes."""

    kind: str
    lanes: frozenset
    began: float
    ended: float  # it has no more effect on the engines
    recovered: float


class Oracle:
    def __init__(self, history):
        self.history = history
        self.lanes = {lane.name: lane for lane in history.scenario.lanes}
        self.hardware_of = cache(self._hardware_of)
        self.windows = [self._window(each) for each in history.troubles if each.mishap.kind != "bad reload"]

    # Mishaps

    def is_troubled(self, lanes, since, until, *, admin=True, recovering=True):
        """Whether a mishap bore on one of these lanes at some time in between."""
        return any(
            each.began <= until + self.history.in_transit
            and since <= (each.recovered if recovering else each.ended)
            and (admin or each.kind not in ADMIN_ACTIONS)
            and not each.lanes.isdisjoint(lanes)
            for each in self.windows
        )

    def _window(self, trouble):
        kind, lane, ended = trouble.mishap.kind, self.lanes[trouble.mishap.lane], trouble.ended
        if kind in ADMIN_ACTIONS:
            lanes = frozenset(self.lanes.values() if kind == "reload" else [lane])
            return Window(kind, lanes, trouble.began, ended + self.history.in_transit, ended + RECOVERY_FROM_ADMIN)
        lanes = frozenset(each for each in self.lanes.values() if each.server == lane.server)
        stays = [stay for stay in self.history.stays if stay.lane in lanes]
        if kind == "slow":
            recovered = max(self._relearned(each, ended) for each in lanes)
            return Window(kind, lanes, trouble.began, ended, recovered)
        struck = [stay.ended for stay in stays if trouble.began <= stay.began <= ended]  # a hang outlasts its cause
        ended = max([ended, *struck]) + self.history.in_transit
        if kind == "busy":
            return Window(kind, lanes, trouble.began, ended, ended + RECOVERY_FROM_BUSY)
        recovered = min(ended + RECOVERY, max(self._proved_well(each, ended) for each in lanes))
        return Window(kind, lanes, trouble.began, ended, recovered)

    def _proved_well(self, lane, since):
        """When every replica had seen the lane finish an answer, which closes its breaker."""
        ends = [inf] * self.history.scenario.replicas
        for stay in self.history.stays:
            exchange = self.exchange_of(stay)
            if exchange and stay.lane == lane and stay.began > since and stay.token_times and not stay.abandoned:
                replica = self.replica_of(exchange)
                ends[replica] = min(ends[replica], stay.ended + self.history.in_transit)
        return max(ends)

    def _relearned(self, lane, since):
        stays = (stay for stay in self.history.stays if stay.lane == lane and stay.began > since)
        ends = sorted(stay.ended for stay in stays if len(stay.token_times) >= FLOOR_TOKENS)
        needed = REQUESTS_TO_RELEARN * self.history.scenario.replicas
        return ends[needed - 1] if len(ends) >= needed else inf

    # Lanes

    def _hardware_of(self, lane):
        """The lane, with all that it takes turns with, directly or through others."""
        found = {lane}
        for _ in self.lanes:
            found |= {other for other in self.lanes.values() if any(_take_turns(other, each) for each in found)}
        return frozenset(found)

    def lanes_of(self, exchange, until=None):
        """All that its route has had, with fallbacks."""
        routes = self.history.routes_of(exchange, until)
        return {self.lanes[name] for route in routes for name in route["lanes"] + route["fallback"]}

    def able_lanes(self, exchange, until):
        """The route's own lanes that could have served it, had they been free, from its arrival until then."""
        request, routes = exchange.request, self.history.routes_of(exchange, until)
        all_lanes = self.lanes_of(exchange, until)
        if self.is_troubled(all_lanes, exchange.began, until, admin=False, recovering=False):
            return []  # it may have been sent to a broken lane, which leaves no note
        if request.api == "embeddings" and len({lane.model for lane in all_lanes}) > 1:
            return []  # they keep to one of the models
        written = [stay.lane for stay in self.history.stays_of(exchange) if stay.began < until and stay.token_times]
        return [
            lane
            for lane in written[-1:] or map(self.lanes.get, routes[0]["lanes"])  # only its own lane is sure to go on
            if all(lane.name in route["lanes"] for route in routes)
            and lane.decode >= HEADROOM * max(self.floors_of(exchange))
            and not self.is_troubled(self.hardware_of(lane), exchange.began, until)
        ]

    def has_been_timed(self, lane, exchange, prompt_tokens, at):
        """Whether that request's replica knew the lane's prefill speed for such a prompt (docs/admission.md)."""
        replicas = self.history.scenario.replicas
        since = max((each.began for each in self.windows if each.kind == "reload" and each.began < at), default=0)
        return lane.declared or any(
            stay.lane == lane
            and stay.token_times
            and since < stay.began
            and stay.token_times[0] < at
            and stay.ended < at
            and not stay.abandoned
            and 4 * (stay.job.prompt_tokens - stay.job.cached) >= prompt_tokens
            and (stay.number is not None or replicas == 1)
            and (replicas == 1 or self.exchange_of(stay).request.replica == exchange.request.replica)
            for stay in self.history.stays
        )

    def is_loaded(self, lane, at):
        """On a server with several models, only the one that was used last is sure to be."""
        if lane.server.room is None:
            return True
        stays = [stay for stay in self.history.stays if stay.lane.server == lane.server and stay.began < at]
        return bool(
            stays
            and stays[-1].lane == lane
            and stays[-1].job
            and not self.is_troubled([lane], stays[-1].began, at, admin=False)
        )

    def seconds_to_yield(self, lanes):
        """An engine notices a cancellation only between its steps."""
        return sum(PREFILL_CHUNK / lane.prefill + lane.step_seconds(lane.slots) for lane in lanes)

    # Requests

    def exchange_of(self, stay):
        return self.history.exchanges_by_number.get(stay.number)

    def replica_of(self, exchange):
        return exchange.request.replica % self.history.scenario.replicas

    def is_question(self, stay):
        """A lane that seems to have hung is asked for one token, whatever it has already (docs/failures.md)."""
        asked = stay.is_probe and stay.job and stay.job.length <= 1
        return asked and self.is_troubled(self.hardware_of(stay.lane), stay.began, stay.began, admin=False)

    def floors_of(self, exchange):
        """One, unless it arrived during a reload."""
        request = exchange.request
        own = self.history.scenario.keys[request.key].get("floor") if request.floor is None else request.floor
        if request.api == "embeddings":
            return [0]
        return [route["floor"] if own is None else own for route in self.history.routes_of(exchange)]

    def max_wait(self, exchange):
        return max(route["max_wait"] for route in self.history.routes_of(exchange))

    def may_be_at_key_limit(self, exchange, spell):
        key = exchange.request.key
        if not (limit := self.history.scenario.keys[key].get("max_streams")):
            return False
        others = [each for stay in spell.running if (each := self.exchange_of(stay)) and each.request.key == key]
        unseen = self.is_troubled(self.lanes.values(), spell.began, spell.ended, admin=False, recovering=False)
        return unseen or len(others) >= limit

    def is_pausable(self, stay, at):
        """Whether the stay has no floor, and would resume or restart if it were paused then (docs/pausing.md)."""
        if not (stay.job and (exchange := self.exchange_of(stay))):
            return False
        request = exchange.request
        resumes = request.api == "chat" and not request.special and stay.lane.server.dialect != "openai"
        return (
            request.api != "embeddings"
            and request.pause == "auto"
            and (resumes or not request.stream)
            and not any(self.floors_of(exchange))
            and not self.may_go_first(exchange, stay.began, at)
            and len(self.interruptions(exchange, until=stay.began)) < 2
        )

    def interruptions(self, exchange, until=inf):
        """The stays that the gateway cut short while the client was still there."""
        until = min(until, (exchange.ended or inf) - self.history.in_transit)
        stays = (stay for stay in self.history.stays_of(exchange) if stay.abandoned and stay.ended <= until)
        return [stay for stay in stays if not stay.job or len(stay.token_times) < max(stay.job.length, 1)]

    def may_go_first(self, exchange, since, until):
        """Whether it may have been ahead of its priority at some time in between, so that it would not starve."""
        earlier = [stay for stay in self.history.stays if self.history.may_serve(stay, exchange) and stay.began < since]
        out_of_time = earlier and until - exchange.began >= min(
            route["max_wait"] for route in self.history.routes_of(exchange)
        )
        first, last = (max(bisect_right(self._spell_starts, at) - 1, 0) for at in (since - 0.1, until))
        owed = self._owed[self._sharer(exchange)][first : last + 2]
        return bool(out_of_time) or max(owed, default=0) >= LEAST_TURN

    @cached_property
    def _spell_starts(self):
        return [spell.began for spell in self.history.spells]

    @cached_property
    def _owed(self):
        """For each priority on each replica, the most lane time that it can have been owed as each spell began."""
        owed = {self._sharer(each): [0] for each in self.history.exchanges}
        for spell in self.history.spells:
            served = [(stay.lane, each) for stay in spell.running if (each := self.exchange_of(stay))]
            present = [*spell.perhaps_waiting, *(each for _, each in served)]
            highest = max((each.request.rank for each in present), default=0)
            for sharer, debts in owed.items():
                has = {lane for lane, each in served if self._sharer(each) == sharer}
                waiters = (each for each in spell.perhaps_waiting if self._sharer(each) == sharer)
                wanted = (self.lanes_of(each, spell.began) for each in waiters if each.request.rank < highest)
                crowded = {lane for lanes in wanted if has.isdisjoint(lanes) for lane in lanes}
                rate = LARGEST_SHARE * len(crowded) if crowded else -SLOWEST_REPAYMENT * bool(has)
                debts.append(min(max(debts[-1] + rate * (spell.ended - spell.began), 0), MOST_OWED))
        return owed

    def _sharer(self, exchange):
        """Each replica keeps its own shares (docs/replicas.md)."""
        return exchange.request.rank, self.replica_of(exchange)


def _take_turns(one, other):
    return one.server.gpu == other.server.gpu or (one.exclusive and other.exclusive)
