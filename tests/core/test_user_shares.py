"""A key's users share its time, and a key gains nothing by having many."""

from collections import Counter

import pytest

from gateway.config.models import Limits
from gateway.core.policy import tuning
from tests.core.test_shares import busy, keys, serve  # noqa: F401
from tests.core.world import World, lane

# ruff: noqa: F811


def users(requests):
    return "".join(request.demand.user[:1] or "-" for request in requests)


@pytest.mark.parametrize("heavy", ["h", ""], ids=["named", "anonymous"])
@pytest.mark.parametrize("limit", [None, 1], ids=["lane", "max_streams"])
def test_a_heavy_users_backlog_does_not_keep_a_colleague_waiting(heavy, limit):
    world = World(lane("a", slots=4 if limit else 1))
    for _ in range(200):
        world.ask("a", key="chat", user=heavy, max_streams=limit)
    for _ in range(3):
        serve(world, 20)
        assert world.ask("a", key="chat", user="light", max_streams=limit) in serve(world, 3)


def test_nor_does_it_while_many_others_run():
    world = World(lane("a", slots=1), *(lane(f"b{number}", slots=4) for number in range(10)))
    for number in range(40):
        world.write(world.ask(f"b{number // 4}", key="chat", user=f"u{number}"), 1)
    assert len(world.running) > tuning.MOST_SHARERS
    for _ in range(50):
        world.ask("a", key="chat", user="heavy")
    assert world.ask("a", key="chat", user="light") in serve(world, 3)


def test_users_share_time_and_not_turns(busy):
    for user in "L" * 20 + "s" * 400:
        busy.ask("a", key="chat", user=user)
    seconds = {"L": 5, "s": 0.25, "": 0}
    counts = Counter(users(serve(busy, 210, lambda request: seconds[request.demand.user])))
    assert counts["s"] * seconds["s"] == pytest.approx(counts["L"] * seconds["L"], rel=0.15)


def test_a_key_gains_nothing_by_naming_many_users(busy):
    for number in range(200):
        busy.ask("a", key="x", user=f"u{number}")
    for _ in range(100):
        busy.ask("a", key="y", user="only")
    counts = Counter(keys(serve(busy, 101)))
    assert abs(counts["x"] - counts["y"]) <= 2


def test_a_stream_of_new_names_does_not_starve_a_user_who_stays(busy):
    for _ in range(100):
        busy.ask("a", key="chat", user="stays")
    served = []
    for number in range(120):
        while sum(demand.user != "stays" for demand in busy.scheduler.queue.waiters) < 3:
            busy.ask("a", key="chat", user=f"new {number} {busy.now}")
        served += serve(busy, 1, lambda request: 3)
    assert users(served).count("s") == pytest.approx(120 / 4, rel=0.35)


def test_any_number_of_users_stand_in_a_few_lines_and_are_forgotten(busy):
    waiters = busy.scheduler.queue.waiters
    for number in range(300):
        busy.ask("a", key="chat", user=f"u{number}")
    assert len({waiter.line for waiter in waiters.values()}) == tuning.MOST_SHARERS + 1
    first = next(iter(waiters.values()))
    serve(busy, 301)
    assert not waiters and not first.group._classes[first.demand.priority].users["chat"]


def test_a_full_queue_sheds_the_user_who_has_filled_it():
    world = World(lane("a", slots=1))
    fleet = world.scheduler.fleet
    fleet.config = fleet.config.model_copy(update={"limits": Limits(max_queue=10)})
    heavy = [world.ask("a", key="chat", user="heavy") for _ in range(11)]
    light = world.ask("a", key="chat", user="light")
    assert (light.refusal, heavy[-1].refusal.code) == (None, "queue_full")
    assert world.ask("a", key="chat", user="heavy").refusal.code == "queue_full"


def test_a_users_predicted_start_leaves_out_a_colleagues_backlog(busy):
    queue = busy.scheduler.queue
    asked = [busy.ask("a", key="chat", user=user) for user in "h" * 100 + "l"]
    waiters = [queue.waiters[each.demand] for each in asked[-2:]]
    heavy, light = (queue.predicted_start(each, queue.decide(each, busy.now)) for each in waiters)
    assert light < heavy / 10
