"""Gives the real scheduler its facts, on a clock that the test turns, and notes what it commands."""

from itertools import count

from msgspec.structs import replace

from gateway.config.models import Config
from gateway.core.fleet.lease import Lease, LeaseState, Prefill
from gateway.core.fleet.server import ServerReport, Traits
from gateway.core.messages import (
    Ask,
    Dropped,
    Failed,
    Finished,
    Limitation,
    Pause,
    Paused,
    Probe,
    Refuse,
    Replicas,
    Start,
)
from gateway.core.model.prefill import resume_after
from gateway.core.model.speed.curve import Sample
from gateway.core.model.speed.profile import Profile, Solo
from gateway.core.model.tokens import measure
from gateway.core.scheduler import Scheduler
from gateway.domain import Demand, Facts, Kind, Prompt, State, Usage

START = 1000.0
TRAITS = ("truncates", "keeps_prompts", "may_continue", "slices", "read_step", "caches", "shares_cache", "skips_cache")
_gpus = count()


class Plan:
    """What a test says of a lane. Once a World has built the lane, this stands for it."""

    def __init__(self, name, speeds, prefill, slots, **fields):
        self.name, self.speeds, self.world = name, speeds, None
        self.probeable = fields.pop("probeable", False)
        self.settings = {"url": f"http://{name}", "host": "box", "speed": {"prefill": prefill}}
        self.settings |= {"gpus": sorted(fields.pop("gpus", [next(_gpus) % 500]))}
        self.settings |= {"exclusive": fields.pop("exclusive", None)}
        if sparsity := fields.pop("sparsity", None):
            self.settings["experts"] = {name: getattr(sparsity, name) for name in ("total", "active", "max_touched")}
        self.report = {"state": fields.pop("state", State.UP), "detail": fields.pop("detail", "")}
        self.report["engine"] = Traits(counts=True, **{name: fields.pop(name) for name in TRAITS if name in fields})
        self.report["models"] = (Facts("m", slots=slots, **fields),)

    def __getattr__(self, name):
        return getattr((self.world or World(self)).lanes[self.name], name)


def lane(name="a", speeds=None, prefill=None, slots=8, **fields):
    """`speeds` are what has been measured, in tokens/s for each stream, by batch size."""
    return Plan(name, speeds, prefill, slots, **fields)


def flat(speed, slots=8):
    """The speeds of a lane on which batching is free."""
    return dict.fromkeys(range(1, slots + 1), speed)


def lease(lane_id="a", at=0.0, prompt=0, terms=None, **state):
    """As another replica might report it."""
    return Lease("0", lane_id, at, LeaseState(Prefill(prompt, prompt), **state), **terms or {})


def text(*messages):
    return measure(messages, len(messages), 0, b"secret", starts=range(len(messages)))


class Request:
    def __init__(self, demand, queue):
        self.demand = demand
        self.grant = self.refusal = None
        self.asked_to_pause = None  # the cause
        self._queue = queue

    @property
    def waiter(self):
        return self._queue.waiters[self.demand]

    @property
    def lease(self):
        return self.grant.lease

    @property
    def lane(self):
        """The name of the lane that it started on, if it has."""
        return self.grant and self.grant.lane.name

    @property
    def cause(self):
        """The rule that it waits on, if it waits."""
        return None if self.grant or self.refusal else self.waiter.cause

    @property
    def error(self):
        return self.refusal and (self.refusal.status, self.refusal.code)


class World:
    """The route `all` has every lane but the fallback, and each lane has a route of its own name."""

    def __init__(self, *lanes, fallback=(), routes=None, **settings):
        self.now = START
        self.running = []  # in the order in which they started
        self.probes = []  # grants
        self.on_start = lambda request, grant: None
        self._plans = {plan.name: plan for plan in (*lanes, *fallback)}
        every = {"lanes": [each.name for each in lanes], "fallback": [each.name for each in fallback]}
        routes = routes or {name: {"lanes": [name]} for name in self._plans} | {"all": every}
        self._routes = {name: route | settings for name, route in routes.items()}
        self._requests = {}
        self._numbers = count()
        self.scheduler = Scheduler(self._config(), lambda lane_id, identity: Profile(identity))
        self.queue = self.scheduler.queue
        self._configure()
        self.lanes = self.scheduler.fleet.lanes
        for plan in self._plans.values():
            plan.world = self
            self.lanes[plan.name].probes_paused = not plan.probeable
            self.measure(plan.name, plan.speeds)

    def _config(self):
        lanes = {name: plan.settings for name, plan in self._plans.items()}
        return Config.model_validate({"lanes": lanes, "routes": self._routes, "limits": {"max_queue": 10**6}})

    def _reports(self):
        return {name: ServerReport(n, **plan.report) for n, (name, plan) in enumerate(self._plans.items())}

    def _configure(self):
        self._note(self.scheduler.configured(self._config(), self._reports(), {}, self.now))

    def measure(self, name, speeds):
        profile = self.lanes[name].profile
        for _ in range(3 if speeds else 0):
            for batch, speed in speeds.items():
                profile.add_step(Sample(batch, 0, 1 / speed, 64))
            profile.add_solo(Solo(self.now, 1 / speeds[1], 0))

    def link(self, *lanes, exclusive=False):
        """Makes them neighbours, or partners."""
        gpu = 500 + next(_gpus) % 500
        for each in lanes:
            settings = self._plans[each.name].settings
            settings |= {"exclusive": "card"} if exclusive else {"gpus": [*settings["gpus"], gpu]}
        self._configure()
        for each in lanes:  # a profile belongs to a placement
            if not each.profile.count:
                self.measure(each.name, self._plans[each.name].speeds)

    def turn(self, which, state, slots=None):
        """Its server reports a new state."""
        report = self._plans[which.name].report
        report["state"] = state
        report["models"] = (Facts("m", slots=slots),) if slots else report["models"]
        self.now += 1e-6
        self._note(self.scheduler.server_reported(self._reports()[which.name], self.now))

    def remove(self, name):
        """A reload takes the lane out, with every route that names it."""
        reports = self._reports()
        del self._plans[name], reports[name]
        self._routes = {route: each for route, each in self._routes.items() if name not in each["lanes"]}
        self._note(self.scheduler.configured(self._config(), reports, {}, self.now))

    def hear(self, **news):
        self._note(self.scheduler.replicas_reported(Replicas(**news), self.now))

    def ask(self, route="all", prompt=10, **fields):
        """`prompt` is a Prompt, or a number of tokens."""
        prompt = prompt if isinstance(prompt, Prompt) else Prompt(fixed=prompt)
        self.now += 1e-6
        demand = Demand(str(next(self._numbers)), route, arrived=self.now, prompt=prompt, **fields)
        return self._arrive(Request(demand, self.queue))

    def retry(self, request):
        """It has lost its lane, to a failure or to another replica, and asks again."""
        grant, request.grant, request.demand = request.grant, None, request.demand.again()
        self.running.remove(request)
        self._note(self.scheduler.ended(grant, Dropped(sent=False), self.now))
        self._arrive(request)
        self.wait(0)

    def decline(self, request):
        request.asked_to_pause = None
        self._note(self.scheduler.limited(request.grant, Limitation.NO_PAUSE, "it declined", self.now))

    def pause(self, request, restarts=False):
        """It ends its attempt as it was asked to, and asks again."""
        assert request.asked_to_pause
        grant, resume = request.grant, resume_after(request.grant, self.now, restarts)
        deadline = self.now + request.demand.max_wait - resume.waited
        request.demand = replace(request.demand, retry=True, resume=resume, deadline=deadline)
        request.grant = request.asked_to_pause = None
        self.running.remove(request)
        self._note(self.scheduler.ended(grant, Paused(), self.now))
        self._arrive(request)
        self.wait(0)

    def _arrive(self, request):
        self._requests[request.demand] = request
        self._note(self.scheduler.arrived(request.demand, self.now))
        return request

    def write(self, request, tokens, seconds=0):
        """The request has had this many tokens, the first of them so many seconds ago. The profile learns nothing."""
        self.scheduler.stalled(self.now)
        request.lease.state.first_at, request.lease.state.tokens = self.now - seconds, tokens
        request.lease.state.counted_at = self.now
        progress = request.grant.progress
        progress.events, progress.tokens, progress.first_at = tokens, tokens, self.now - seconds
        self._note(self.scheduler.disturbed(request.grant.lane, self.now))
        return request

    def decode(self, requests, speed, seconds):
        """They get their tokens one by one, and the profile learns from them."""
        for _ in range(round(speed * seconds)):
            self.wait(1 / speed)
            for request in requests:
                self._note(self.scheduler.progressed(request.grant, 1, None, self.now) or ())

    def hide(self, request):
        self._note(self.scheduler.limited(request.grant, Limitation.UNSEEN, "it is unseen", self.now))

    def finish(self, request, cached=None):
        self.running.remove(request)
        self.scheduler.stalled(self.now)
        self.end(request, cached)

    def end(self, request, cached=None):
        usage = Usage(request.lease.prompt_tokens, cached=cached)
        self._note(self.scheduler.ended(request.grant, Finished(usage), self.now))

    def cancel(self, request):
        self.running.remove(request)
        self._note(self.scheduler.ended(request.grant, Dropped(), self.now))
        self.wait(0)

    def fail(self, request):
        self.running.remove(request)
        self._note(self.scheduler.ended(request.grant, Failed(Kind.BROKEN, "closed the connection"), self.now))

    def leave(self, request):
        del self._requests[request.demand]
        self._note(self.scheduler.left(request.demand, self.now))
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        while self.scheduler.next_wake <= self.now:
            self._note(self.scheduler.time_passed(self.now))

    def wake(self):
        """Goes to the very instant at which the scheduler asked to be woken."""
        self.now = self.scheduler.next_wake
        self._note(self.scheduler.time_passed(self.now))

    def serve_all(self):
        """Finishes the oldest request until none runs, and returns them in that order."""
        served = []
        while self.running:
            served.append(self.running[0])
            self.finish(served[-1])
        return served

    def _note(self, commands):
        for command in commands:
            match command:
                case Start(grant):
                    request = self._requests.pop(grant.demand)  # so no request is answered twice
                    self.on_start(request, grant)
                    request.grant = grant
                    self.running.append(request)
                case Refuse(demand, refusal):
                    self._requests.pop(demand).refusal = refusal
                case Pause(grant, cause):
                    next(each for each in self.running if each.grant is grant).asked_to_pause = cause
                case Probe(grants):
                    self.probes += grants
                case Ask(lane):
                    self._note(self.scheduler.answered(lane, self.now))
