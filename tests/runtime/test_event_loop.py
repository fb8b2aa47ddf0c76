"""Where uvloop differs from asyncio's loop, and the gateway counts on asyncio's ways."""

import asyncio
import socket
import threading
import time
from contextlib import ExitStack, suppress
from functools import wraps

import pytest

from gateway.http.listener import Acceptor, listen
from gateway.runtime import event_loop
from gateway.simulator.clock import VirtualLoop


def on_the_gateways_loop(test):
    @wraps(test)
    def run(*args, **fixtures):
        event_loop.run(test(*args, **fixtures))

    return run


@on_the_gateways_loop
async def test_the_gateway_serves_on_uvloop():
    assert isinstance(asyncio.get_running_loop(), event_loop.Loop)


def test_a_loop_that_the_program_has_chosen_stands(monkeypatch):
    async def note_loop():
        loops.append(asyncio.get_running_loop())

    loops = []
    monkeypatch.setattr(asyncio, "new_event_loop", VirtualLoop)
    event_loop.run(note_loop())
    assert [type(loop) for loop in loops] == [VirtualLoop]


@on_the_gateways_loop
async def test_the_loops_time_moves_within_a_pass():
    loop = asyncio.get_running_loop()
    assert time.monotonic() <= loop.time() <= time.monotonic()


@pytest.mark.parametrize("delay", [-1, 0, 0.0004, 0.0014])
@on_the_gateways_loop
async def test_a_timer_never_rings_early_and_says_when_it_is_due(delay):
    loop = asyncio.get_running_loop()
    for _ in range(30):
        rung, due = asyncio.Event(), time.monotonic() + delay
        timer = loop.call_at(due, rung.set)
        await rung.wait()
        assert min(time.monotonic(), timer.when()) >= due


@on_the_gateways_loop
async def test_names_that_hang_hold_no_other_up(monkeypatch):
    def getaddrinfo(host, port, **options):
        if host == "hangs.test":
            answered.wait()
        return [host]

    loop, answered = asyncio.get_running_loop(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    hanging = asyncio.gather(*(loop.getaddrinfo("hangs.test", 80) for _ in range(3)))
    await asyncio.sleep(0)
    try:
        assert await loop.getaddrinfo("well.test", 80, type=socket.SOCK_STREAM) == ["well.test"]
    finally:
        answered.set()
        await hanging


@on_the_gateways_loop
async def test_a_crowd_of_clients_is_accepted_in_a_few_passes():
    def new_connection():
        accepted.append(Hangup())
        return accepted[-1]

    class Hangup(asyncio.Protocol):
        def connection_made(self, transport):
            transport.close()

    accepted = []
    with listen("127.0.0.1", 0) as listener, ExitStack() as clients:
        for _ in range(100):
            clients.enter_context(socket.create_connection(listener.getsockname()))
        accepting, passes = asyncio.create_task(Acceptor(new_connection, ()).run(listener)), 0
        while len(accepted) < 100:
            await asyncio.sleep(0)
            passes += 1
        accepting.cancel()
        await asyncio.wait([accepting])
    assert passes < 50


@on_the_gateways_loop
async def test_a_cancelled_connection_does_not_close_the_next_owner_of_its_descriptor():
    with socket.create_server(("127.0.0.1", 0)) as server:
        first = socket.create_connection(server.getsockname())
        opening = asyncio.create_task(asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=first))
        asyncio.get_running_loop().call_soon(opening.cancel)
        with suppress(asyncio.CancelledError):
            await opening
        assert opening.cancelled()
        assert first.fileno() == -1
