"""Over TLS, clients are treated as they are without it."""

import asyncio
import signal
import socket
import ssl
import time
from contextlib import asynccontextmanager

import pytest
import pytest_asyncio

from gateway.http.connection import protocol_factory
from gateway.http.listener import open_tls
from gateway.simulator import Fault, words
from tests.harness import Client, chat_config, until
from tests.harness.tls import Authority, TlsGateway
from tests.http.test_stuck_connections import app

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(module_rig):
    return await module_rig.engine(context=2**20)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway(module_rig, engine):
    module_rig.gateway_class = TlsGateway
    return await module_rig.serve(chat_config(engine))


async def test_it_announces_https_and_streams(gateway):
    reply = await gateway.chat("chat", stream=True, padding="x" * 2**20)
    assert (reply.whole, reply.text) == (True, words(16))
    assert f"serving https://127.0.0.1:{gateway.port}/v1" in gateway.log


async def test_a_client_that_leaves_stops_its_engine(gateway, engine):
    engine.fault = Fault("hang", after=1)
    async with gateway.running("chat"):
        assert engine.active == 1
    await until(lambda: engine.active == 0)
    engine.fault = None


async def test_plain_http_is_told_to_use_https(gateway):
    async with Client(f"http://127.0.0.1:{gateway.port}") as client:
        reply = await client.chat("chat")
    assert (reply.status, reply.error["message"]) == (400, "This port serves TLS. Use https://.")


async def test_sighup_takes_up_a_renewed_certificate_and_not_a_broken_one(gateway, engine):
    async def served():
        return (await asyncio.to_thread(ssl.get_server_certificate, ("127.0.0.1", gateway.port))).strip()

    engine.fault = Fault("pause", after=1)
    async with gateway.running("chat") as reply:
        gateway.authority.issue()
        renewed = gateway.authority.cert_file.read_text().strip()
        assert await served() != renewed
        await gateway.reload(chat_config(engine))
        assert await served() == renewed
        engine.fault.release()
        assert (await reply.read()).whole
    engine.fault = None
    gateway.authority.key_file.write_text("half a key")
    gateway.send_signal(signal.SIGHUP)
    await until(lambda: "keeping the last good certificate" in gateway.log)
    assert await served() == renewed


async def test_sigterm_lets_a_stream_finish_and_waits_for_no_handshake(module_rig):
    module_rig.gateway_class = TlsGateway
    engine = await module_rig.engine(fault=Fault("pause", after=1))
    gateway = await module_rig.serve(chat_config(engine))
    with socket.create_connection(("127.0.0.1", gateway.port)):
        async with gateway.running("chat") as reply:
            gateway.process.terminate()
            await gateway.until_status(lambda now: now["state"] == "stopping")
            engine.fault.release()
            assert (await reply.read()).whole
        assert await gateway.exited() == 0


@asynccontextmanager
async def accepted(authority):
    """The gateway's end of a connection and the task that opens it, and the client's end, which blocks."""
    ours, theirs = socket.socketpair()
    theirs.settimeout(30)
    connections = set()
    connection = protocol_factory(app, connections)()
    opening = asyncio.create_task(open_tls(lambda: connection, lambda: connection, authority.server_context, ours))
    with theirs:
        yield connection, opening, theirs
        if connections:
            connection.output.abort()


@asynccontextmanager
async def having_sent(directory, request):
    """Its client raises if the connection ends with no close_notify."""
    authority = Authority(directory)
    async with accepted(authority) as (connection, opening, plain):
        wrap = authority.client_context.wrap_socket
        with await asyncio.to_thread(wrap, plain, server_hostname="127.0.0.1", suppress_ragged_eofs=False) as client:
            await opening
            await asyncio.to_thread(client.sendall, request)
            yield connection, client


async def read_to_end(client):
    with client.makefile("rb") as file:
        return await asyncio.to_thread(file.read)


@pytest.mark.parametrize("sent", [b"", b"\x16\x03"], ids=["silent", "begun"])
async def test_a_handshake_has_a_time_limit(tmp_path, monkeypatch, sent):
    monkeypatch.setattr("gateway.http.listener.HANDSHAKE_SECONDS", 0.01)
    async with accepted(Authority(tmp_path)) as (_, opening, client):
        client.sendall(sent)
        with pytest.raises(TimeoutError):
            await opening
        assert await read_to_end(client) == b""


async def test_what_is_neither_tls_nor_http_is_dropped(tmp_path):
    async with accepted(Authority(tmp_path)) as (connection, opening, client):
        client.sendall(bytes(100))
        await opening
        await until(connection.output.is_closing, timeout=5)


async def test_a_client_that_stops_reading_is_seen_to_be_behind_and_dropped(tmp_path):
    async with having_sent(tmp_path, b"GET /5000000 HTTP/1.1\r\n\r\n") as (connection, _):
        await until(lambda: connection.unsent_bytes > 4_000_000)
        now = time.monotonic()
        for later, closed in [(0, False), (59, False), (61, True)]:
            connection.close_if_stuck(now + later)
            assert connection.output.is_closing() == closed


async def test_a_slow_reader_gets_all_of_a_reply_that_ends_with_the_connection(tmp_path):
    async with having_sent(tmp_path, b"GET /5000000 HTTP/1.0\r\n\r\n") as (connection, client):
        await until(connection.output.is_closing)
        connection.close_after_reply()  # as a stop does, though it is closing already
        assert connection.unsent_bytes
        assert (await read_to_end(client)).partition(b"\r\n\r\n")[2] == bytes(5_000_000)


async def test_what_is_not_http_gets_its_400_while_it_is_still_being_sent(tmp_path):
    async with having_sent(tmp_path, b"nonsense\r\n\r\n" + bytes(2**20)) as (_, client):
        assert (await asyncio.to_thread(client.recv, 100)).startswith(b"HTTP/1.1 400")


async def test_close_notify_is_a_client_leaving(tmp_path):
    async with having_sent(tmp_path, b"GET /never HTTP/1.1\r\n\r\n") as (connection, client):
        left = asyncio.Event()
        connection.on_lost = left.set
        await asyncio.to_thread(client.unwrap)
        await until(left.is_set)
