"""Requests go where their model is loaded, and loads are few and harm nobody."""

import pytest

from gateway.core.explain import explain
from gateway.core.fleet.server import ServerReport, Traits
from gateway.domain import Code, Demand, Facts, PauseCause, Priority, Prompt, State
from tests.core.world import World, flat, lane


class Boxes(World):
    """Servers that all have the models a, b and c. The lane `a1` is model a on server 1, and route `a` has each a."""

    def __init__(self, *loaded, room=None, idle_first=False, same="", **settings):
        """`loaded` has a string for each server, with the models that it has loaded. The models in `same` are one."""
        self.loaded, self.room, self.idle_first = list(loaded), room, idle_first
        self.runners = dict.fromkeys(same, "shared")
        plans = [lane(f"{model}{n}", flat(100), 1000, gpus=[n]) for n in range(len(loaded)) for model in "abc"]
        for plan in plans:
            plan.settings |= {"url": f"http://box{plan.name[1]}", "model": plan.name[0]} | settings
        routes = {model: {"lanes": [plan.name for plan in plans if plan.name[0] == model]} for model in "abc"}
        super().__init__(*plans, routes=routes)

    def _report(self, n):
        models = tuple(
            Facts(m, slots=4, loaded=m in self.loaded[n], max_loaded=self.room, runner=self.runners.get(m, m))
            for m in "abc"
        )
        return ServerReport(n, State.UP, "", Traits(may_continue=True, evicts_idle_first=self.idle_first), True, models)

    def _reports(self):
        return {name: self._report(int(name[1])) for name in self._plans}

    def now_has(self, models, server=0):
        self.loaded[server] = models
        self._note(self.scheduler.server_reported(self._report(server), self.now))

    def first_token(self, request):
        self._note(self.scheduler.progressed(request.grant, 1, None, self.now) or ())
        return request

    def serve(self, request, seconds=1):
        """On a server with room for one."""
        self.now_has(request.lane[0], int(request.lane[1]))
        self.first_token(request)
        self.wait(seconds)
        self.finish(request)
        return request.lane[0]


def test_a_request_goes_where_its_model_is_loaded():
    world = Boxes("a", "b")
    assert [world.ask(model).lane for model in "abba"] == ["a0", "b1", "b1", "a0"]


def test_it_waits_a_little_for_that_lane_rather_than_load_the_model_again_elsewhere():
    world = Boxes("a", "b", room=1)
    for _ in range(4):
        world.first_token(world.ask("a"))
    fifth = world.ask("a")
    assert fifth.waiter.reasons["a1"].code is Code.RESIDENCY
    world.wait(21)  # longer than the load and the one that would undo it
    assert fifth.lane == "a1"


@pytest.mark.parametrize("told", [{"room": 1}, {"max_loaded": 1}], ids=["by the server", "by the admin"])
def test_a_model_that_is_answering_is_not_evicted(told):
    world = Boxes("a", **told)
    running, rival = world.first_token(world.ask("a")), world.ask("b")
    world.wait(100)
    assert rival.cause is Code.RESIDENCY
    world.finish(running)
    assert rival.lane == "b0"


@pytest.mark.parametrize(("idle_first", "starts"), [(True, "c0"), (False, None)])
def test_nor_is_a_load_risked_on_a_server_that_may_choose_a_busy_model(idle_first, starts):
    world = Boxes("ab", room=2, idle_first=idle_first)
    world.first_token(world.ask("a"))
    assert world.ask("c").lane == starts


def test_unknown_room_holds_nothing_back_and_an_eviction_teaches_it():
    world = Boxes("a")
    first, second = world.ask("a"), world.ask("b")
    assert second.lane == "b0"
    world.finish(first)
    world.now_has("")
    world.now_has("b")
    assert world.ask("a").cause is Code.RESIDENCY


def test_what_only_seemed_an_eviction_is_unlearned():
    world = Boxes("a")
    world.finish(world.ask("b"))
    world.now_has("b")  # a had timed out
    world.finish(world.ask("a"))
    world.now_has("ab")
    assert [world.ask(model).lane for model in "ab"] == ["a0", "b0"]


def test_waiters_are_served_by_model():
    world = Boxes("a", room=1)
    for model in "ab" * 6:
        world.ask(model)
    assert "".join(world.serve(world.running[0]) for _ in range(12)) == "aaaaaabbbbbb"


def test_also_when_answers_end_before_the_server_reports_the_load():
    world = Boxes("a", room=1, slots=1)
    for model in "ba" * 3:
        world.ask(model, max_tokens=0)
    assert [request.lane[0] for request in world.serve_all()] == list("bbbaaa")


@pytest.mark.parametrize(("terms", "longest"), [({}, 33), ({"start_within": 20}, 10), ({"priority": Priority.HIGH}, 2)])
def test_a_steady_stream_for_the_loaded_model_keeps_another_out_for_a_bounded_time(terms, longest):
    world = Boxes("a", room=1)
    world.ask("a")
    rival, seconds = world.ask("b", **terms), 0
    while not rival.lane and seconds < 100:
        world.ask("a")
        world.serve(world.running[0])
        seconds += 1
    assert longest - 4 <= seconds <= longest


def test_a_model_that_has_just_answered_does_not_evict_the_one_that_took_its_place():
    world = Boxes("c", room=1)
    world.finish(world.ask("a"))
    assert (world.ask("b").lane, world.ask("a").cause) == ("b0", Code.RESIDENCY)


def test_batch_work_is_paused_to_make_room_for_a_persons_model():
    world = Boxes("a", room=1)
    batch = world.write(world.ask("a", priority=Priority.LOW, pausable=True), 5)
    person = world.ask("b")
    assert batch.asked_to_pause is PauseCause.PRIORITY
    world.pause(batch)
    assert (person.lane, batch.cause) == ("b0", Code.RESIDENCY)


def test_a_load_is_timed_and_counted_and_then_predicted():
    world = Boxes("a", room=1)
    request = world.ask("b")
    world.wait(3)
    world.serve(request)
    world.serve(world.ask("a"))
    assert world.ask("b").grant.predicted_first_at - world.now == pytest.approx(3, abs=0.1)
    assert world.lanes["b0"].server.residency.loads == {"a": 1, "b": 1}


def test_two_names_for_one_model_count_as_one_load_and_teach_a_room_of_one():
    world = Boxes("c", same="ab", idle_first=True)
    running = world.first_token(world.ask("b"))
    world.now_has("ab")
    assert running.grant.lane.server.residency.loads == {"b": 1}
    assert world.ask("c").cause is Code.RESIDENCY


def test_nor_do_they_wait_for_each_other_or_fill_a_room_of_two():
    loading = Boxes("c", same="ab", room=1)
    assert [loading.ask(model).lane for model in "ab"] == ["a0", "b0"]
    loaded = Boxes("ab", same="ab", room=2)
    assert [loaded.ask(model).lane for model in "ac"] == ["a0", "c0"]


def test_a_load_is_no_reason_to_refuse_a_request_as_late():
    assert Boxes("a", room=1).ask("b", start_within=1, refuse_late=True).lane == "b0"


@pytest.mark.parametrize(("busy", "outcome"), [(False, "start"), (True, "refuse")], ids=["it can load", "it must wait"])
def test_explain_refuses_as_late_only_what_admission_would(busy, outcome):
    world, terms = Boxes("a", room=1), {"start_within": 1, "refuse_late": True}
    if busy:
        world.first_token(world.ask("a"))
    demand = Demand("dry run", "b", arrived=world.now, prompt=Prompt(fixed=10), **terms)
    explained = explain(world.queue, world.scheduler.fleet.routes["b"], demand, world.now)
    assert (explained["outcome"], explained["late"]) == (outcome, True)
    assert world.ask("b", **terms).lane == explained["lane"]
