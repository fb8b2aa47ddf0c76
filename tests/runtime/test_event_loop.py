"""Where uvloop differs from asyncio's loop, and the gateway counts on asyncio's ways."""

import asyncio
import socket
import struct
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
from gateway.http.connection import protocol_factory
from gateway.http.listener import Acceptor, listen, open_plain
from gateway.runtime import event_loop
from gateway.simulator.clock import VirtualLoop
from tests.harness import until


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


@pytest.mark.parametrize("passes", range(8))
@on_the_gateways_loop
async def test_a_client_that_is_taken_as_accepting_ends_is_answered_and_seen_to_leave(passes):
    """Cancelled in one pass of these, uvloop would close the socket under the request, and tell nobody."""

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 503})
        await send({"type": "http.response.body"})

    def new_connection():
        made.append(protocol_factory(app, connections)())
        return made[-1]

    made, connections = [], set()
    with listen("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname(), timeout=30) as client:
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        accepting = asyncio.create_task(Acceptor(partial(open_plain, new_connection), connections).run(listener))
        while not made:
            await asyncio.sleep(0)
        for _ in range(passes):
            await asyncio.sleep(0)
        accepting.cancel()
        assert (await asyncio.to_thread(client.recv, 4096)).startswith(b"HTTP/1.1 503")
    await until(lambda: not connections)


@pytest.mark.parametrize("passes", range(5))
@on_the_gateways_loop
async def test_a_reply_to_a_client_that_has_reset_its_connection_is_dropped(passes, caplog):
    async def app(scope, receive, send):
        client.close()
        for _ in range(passes):
            await asyncio.sleep(0)
        await send({"type": "http.response.start", "status": 200})
        for size in (1, 1, 200_000, 0):
            await send({"type": "http.response.body", "body": bytes(size), "more_body": size > 0})
        answered.set()

    connections, answered = set(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        await open_plain(protocol_factory(app, connections), server.accept()[0])
        await until(lambda: answered.is_set() and not connections)
    assert not caplog.records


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
