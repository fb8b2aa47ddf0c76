"""A reply that the lane does not stream cannot be timed, but it can raise a doubt."""

import pytest

from gateway.simulator import Curve
from tests.harness import CHAT, until, user


@pytest.mark.virtual_clock
async def test_a_slow_whole_reply_brings_a_probe_and_the_lane_is_left(engines, front):
    fast, steady = await engines(curve=Curve({1: 300})), await engines(curve=Curve({1: 150}))
    gateway = await front(fast, steady, floor=70)

    async def served_by():
        reply = await gateway.post("/v1/messages", {"model": "chat", "max_tokens": 24, "messages": [user("Hi")]})
        assert reply.status == 200, reply
        return reply.lane

    async def settled_on_the_fast_lane():
        return [await served_by() for _ in range(3)] == ["a"] * 3

    await until(settled_on_the_fast_lane)
    fast.slowdown, before = 6, len(fast.requests)
    assert [await served_by() for _ in range(6)][3:] == ["b"] * 3
    assert CHAT in [request.path for request in fast.requests[before:]]
