"""Fleets and traffic on paper, for plans."""

from gateway.config.models import Config
from gateway.core.fleet.lane import digest
from gateway.core.model.speed.curve import Sample
from gateway.core.model.speed.profile import Profile, Solo
from gateway.plan.planner import Change, Planner
from gateway.plan.traffic import Arrival, Traffic
from gateway.runtime.profiles import About, Saved


def lane(number, **settings):
    return {"url": f"http://127.0.0.1:{9000 + number}", "gpus": [number]} | settings


def measured(name, speeds, prefill=1000, model="m", **about):
    """A llama.cpp lane's profile. `speeds` are one stream's, by batch size."""
    profile = Profile("x")
    for batch, speed in speeds.items():
        for context in (100, 5000) * 5:  # which show that context costs nothing
            profile.add_step(Sample(batch, context * batch, 1 / speed, 64))
    profile.add_solo(Solo(0, 1 / speeds[1], 100))
    profile.add_prefill(20_000, 20_000 / prefill)
    return Saved.of(profile, About(name, model, "llama.cpp", **{"slots": max(speeds)} | about))


def config_of(lanes, routes=None, keys=None, **terms):
    routes = routes or {"chat": {"lanes": list(lanes)} | terms}
    return Config.model_validate({"lanes": lanes, "routes": routes, "keys": keys or {}})


def by_id(config, *profiles):
    return {digest(config.lanes[each.about.lane].url, each.about.model): each for each in profiles}


def asks(at, prompt=100, reply=101, route="chat", **terms):
    return Arrival(at, route, prompt, reply, str(at), **terms)


def planner(config, profiles, arrivals):
    return Planner(config, by_id(config, *profiles), Traffic(arrivals, "a test"))


def today(config, profiles, arrivals):
    return planner(config, profiles, arrivals).compare(Change()).today
