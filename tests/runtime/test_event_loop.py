"""Where uvloop differs from asyncio's loop, and the gateway counts on asyncio's ways."""

import asyncio
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial, wraps

import pytest

from gateway.cluster.link import connect
from gateway.cluster.redis import RedisLedger
from gateway.http.listener import Acceptor, listen, open_plain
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


@pytest.mark.parametrize("delay", [0.0004, 0.0014])
@on_the_gateways_loop
async def test_a_timer_never_rings_early(delay):
    loop = asyncio.get_running_loop()
    for _ in range(30):
        rung, due = asyncio.Event(), time.monotonic() + delay
        loop.call_at(due, rung.set)
        await rung.wait()
        assert time.monotonic() >= due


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
        acceptor = Acceptor(partial(open_plain, new_connection), ())
        accepting, passes = asyncio.create_task(acceptor.run(listener)), 0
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


@on_the_gateways_loop
async def test_an_address_needs_no_thread_to_be_looked_up():
    loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor()
    loop.set_default_executor(threads)
    threads.shutdown()  # as useless as threads that all wait for a name server
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        client.setblocking(False)
        await loop.sock_connect(client, server.getsockname())
        assert client.getpeername() == server.getsockname()


@pytest.mark.parametrize("closing", ["<&-", "<&- >&- 2>&-"])
def test_it_exits_cleanly_though_it_was_started_without_standard_streams(closing):
    program = "import asyncio; from gateway.runtime import event_loop; event_loop.run(asyncio.sleep(0))"
    assert subprocess.run(["sh", "-c", f'exec "$0" -c "$1" {closing}', sys.executable, program]).returncode == 0


@on_the_gateways_loop
async def test_an_exchange_with_redis_is_not_put_off_by_asking_for_it_again():
    ledger, due = RedisLedger(connect("redis://127.0.0.1:1", None), None, False), time.monotonic() + 60
    ledger._exchange_at(due)
    timer = ledger._timer
    ledger._exchange_at(due)
    assert not timer.cancelled()
