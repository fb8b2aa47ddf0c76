"""A connection that gets nowhere is closed, and one that is being answered never is."""

import asyncio
import socket
import time
from contextlib import ExitStack, asynccontextmanager

import pytest

from gateway.http.connection import protocol_factory
from tests.harness import Client, chat_config, until


async def app(scope, receive, send):
    """Answers with as many bytes as the path says, or waits for the client to leave."""
    if scope["path"] == "/never":
        while (await receive())["type"] != "http.disconnect":
            pass
    else:
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": bytes(int(scope["path"][1:]))})


@asynccontextmanager
async def connected():
    ours, theirs = socket.socketpair()
    connection = protocol_factory(app, set())()
    with theirs:
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
        yield connection
        connection.output.abort()


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [(b"", 60), (b"GET /1 HTT", 60), (b"GET /1 HTTP/1.1\r\n\r\n", 75), (b"GET /1 HTTP/1.1\r\n\r\nGET /", 60)],
    ids=["silent", "half a head", "idle", "half a second head"],
)
async def test_a_silent_client_is_dropped(sent, seconds):
    async with connected() as connection:
        before = time.monotonic()
        connection.data_received(sent)
        await asyncio.sleep(0)  # the app answers in one turn of the loop
        connection.close_if_stuck(before + seconds - 5)
        assert not connection.output.is_closing()
        connection.close_if_stuck(time.monotonic() + seconds + 1)
        assert connection.output.is_closing()


async def test_a_client_that_stops_reading_is_dropped():
    async with connected() as connection:
        connection.data_received(b"GET /5000000 HTTP/1.1\r\n\r\n")
        await until(lambda: connection.unsent_bytes)
        now = time.monotonic()
        for later, closed in [(0, False), (59, False), (61, True)]:
            connection.close_if_stuck(now + later)
            assert connection.output.is_closing() == closed


async def test_a_client_that_waits_for_its_answer_is_kept():
    async with connected() as connection:
        connection.data_received(b"GET /never HTTP/1.1\r\n\r\n")
        connection.close_if_stuck(time.monotonic() + 3600)
        assert not connection.output.is_closing()


@pytest.mark.virtual_clock
@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /healthz HTT",
        b"not HTTP\r\n\r\n",
        b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 9\r\n\r\n{",
        b"POST /absent HTTP/1.1\r\ncontent-length: 9\r\n\r\n{",
    ],
    ids=["nothing", "half a head", "nonsense", "half a body", "half a refused body"],
)
async def test_silent_sockets_do_not_keep_a_health_check_out(engines, serve, monkeypatch, sent):
    monkeypatch.setattr("gateway.http.listener.most_connections", lambda: 8)
    gateway = await serve(chat_config(await engines()))
    with ExitStack() as silent:
        for _ in range(12):
            silent.enter_context(socket.create_connection(("127.0.0.1", gateway.port))).sendall(sent)
        async with asyncio.timeout(4), Client(gateway.url) as client:
            assert (await client.get("/healthz")).status == 200


async def test_a_client_that_has_stopped_sending_gets_the_rest_of_its_reply():
    ours, theirs = socket.socketpair()
    with theirs:
        connection = protocol_factory(app, set())()
        await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, ours)
        theirs.sendall(b"GET /5000000 HTTP/1.1\r\n\r\n")
        await until(lambda: connection.unsent_bytes)
        theirs.shutdown(socket.SHUT_WR)
        with theirs.makefile("rb") as reply:
            assert (await asyncio.to_thread(reply.read)).count(0) == 5_000_000
