"""The real queue and rules on a clock that the test turns, with no engine and no event loop."""

from collections import Counter
from itertools import count

from gateway.config import models
from gateway.core import rules
from gateway.core.lane import Lane, Route
from gateway.core.prompts import measure
from gateway.core.queue import Queue, Waiter
from gateway.core.speed.curve import Sample
from gateway.core.speed.profile import Solo
from gateway.domain import Demand, Prompt, Refusal

START = 1000.0


def lane(name="a", speeds=None, prefill=None, slots=8, **fields):
    """`speeds` are what has been measured, in tokens/s for each stream, by batch size."""
    made = Lane(name, name, slots=slots, **fields)
    made.profile.declared_prefill = prefill
    for _ in range(3 if speeds else 0):
        for batch, speed in speeds.items():
            made.profile.add_step(Sample(batch, 0, 1 / speed, 64))
        made.profile.add_solo(Solo(START, 1 / speeds[1], 0))
    return made


def flat(speed, slots=8):
    """The speeds of a lane on which batching is free."""
    return dict.fromkeys(range(1, slots + 1), speed)


def link(*lanes, relation="neighbours"):
    for each in lanes:
        setattr(each, relation, (*getattr(each, relation), *(other for other in lanes if other is not each)))


def text(*messages):
    return measure(messages, len(messages), 0, b"secret")


class Request:
    def __init__(self, demand, now):
        self.demand = demand
        self.waiter = Waiter(demand, now)
        self.offer = self.lease = self.refusal = None

    @property
    def lane(self):
        """The name of the lane that it started on, if it has."""
        return self.offer and self.offer.lane.name

    @property
    def cause(self):
        """The rule that it waits on, if it waits."""
        return None if self.offer or self.refusal else self.waiter.cause

    @property
    def error(self):
        return self.refusal and (self.refusal.status, self.refusal.code)


class World:
    """The route `all` has every lane but the fallback, and each lane has a route of its own name."""

    def __init__(self, *lanes, fallback=(), **settings):
        self.now = START
        self.lanes = {each.name: each for each in (*lanes, *fallback)}
        self.routes = {name: Route(name, models.Route(**settings), (each,)) for name, each in self.lanes.items()}
        self.routes["all"] = Route("all", models.Route(**settings), lanes, tuple(fallback))
        for each in self.lanes.values():
            each.routes = (each.name, "all")
        self.streams = Counter()
        self.queue = Queue(self.routes, self.streams)
        self.running = []  # in the order in which they started
        self.on_offer = lambda request, offer: None
        self._requests = {}
        self._numbers = count()

    def ask(self, route="all", prompt=10, **fields):
        """`prompt` is a Prompt, or a number of tokens."""
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(fixed=prompt)
        self.now += 1e-6
        request = Request(Demand(str(next(self._numbers)), route, prompt=prompt, **fields), self.now)
        self._requests[request.waiter] = request
        return self._arrive(request)

    def retry(self, request):
        """It has lost its lane, to a failure or to another replica, and asks again."""
        self._release(request)
        request.offer = request.lease = None
        self._arrive(request)
        self.changed()

    def _arrive(self, request):
        if (outcome := self.queue.arrive(request.waiter, self.now)) is not None:
            self._settle(request, outcome)
        return request

    def write(self, request, tokens, seconds=0):
        """The request has had this many tokens, the first of them so many seconds ago."""
        request.lease.first_at, request.lease.tokens = self.now - seconds, tokens
        request.lease.counted_at = self.now
        self.changed(request.offer.lane)
        return request

    def finish(self, request):
        on = request.offer.lane
        on.cache.put(request.demand.prompt, request.lease.prompt_tokens, on.context_pool)
        self._release(request)
        self.changed()

    def _release(self, request):
        on = request.offer.lane
        self.running.remove(request)
        on.leases.remove(request.lease)
        self.streams[request.demand.key] -= 1
        self.queue.touch_key(request.demand.key)
        self.queue.touch(on)

    def leave(self, request):
        self.queue.remove(request.waiter)
        self.changed()

    def wait(self, seconds):
        self.now += seconds
        self.changed(everyone=True)

    def changed(self, *lanes, everyone=False):
        for each in lanes:
            self.queue.touch(each)
        for waiter, outcome in self.queue.advance(self.now, everyone):
            self._settle(self._requests[waiter], outcome)

    def serve_all(self):
        """Finishes the oldest request until none runs, and returns them in that order."""
        served = []
        while self.running:
            served.append(self.running[0])
            self.finish(served[-1])
        return served

    def _settle(self, request, outcome):
        assert not (request.offer or request.refusal), "a request was answered twice"
        if isinstance(outcome, Refusal):
            request.refusal = outcome
            return
        self.on_offer(request, outcome)
        on, demand = outcome.lane, request.demand
        request.offer, request.lease = outcome, rules.grant(outcome, demand, demand.id, self.now)
        on.leases.append(request.lease)
        self.streams[demand.key] += 1
        rules.charge(on, request.lease, self.now)
        on.cache.take(demand.prompt, on.slots - len(on.leases))
        self.running.append(request)
