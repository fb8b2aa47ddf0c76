"""Requests are told apart, and the limit on a head is exact, however their bytes arrive."""

import asyncio
import re
from unittest.mock import Mock

import pytest

from gateway.http.connection import MAX_HEAD_BYTES, protocol_factory
from tests.harness import until

EARLIER = b"POST /a HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}"
CHUNKED = b"POST /a HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n"


def head_of(size, filler):
    start, end = b"GET /b HTTP/1.1\r\ncontent-length: 1\r\n", b"cookie: a\r\n\r\n"
    room = size - len(start) - len(end)
    if filler == "url":
        return start.replace(b"/b", b"/b" + b"b" * room) + end
    lines = b"x: y\r\n" * (room // 6) if filler == "lines" else b""
    return start + lines + end.replace(b" a", b" a" + b"a" * (room - len(lines)))


async def echo(scope, receive, send):
    """Answers with the names of the request's headers, and its body."""
    body, message = b"", {"more_body": True}
    while message.get("more_body"):
        message = await receive()
        body += message.get("body", b"")
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": b"%b <%b>" % (b" ".join(dict(scope["headers"])), body)})


def open_socket(**methods):
    return Mock(is_closing=bool, get_write_buffer_size=int, get_extra_info=lambda *_: None, **methods)


async def answers(data, piece_size):
    """All that a connection writes when it is given `data` in pieces."""
    written = bytearray()
    socket = open_socket(write=written.extend)
    connection = protocol_factory(echo, set())()
    connection.connection_made(socket)
    for start in range(0, len(data), piece_size):
        connection.data_received(data[start : start + piece_size])
    for _ in range(100):  # passes of the loop, of which a request takes a few
        await asyncio.sleep(0)
    connection.connection_lost(None)
    return bytes(written)


def statuses(written):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+)", written)]


@pytest.mark.parametrize("piece_size", [1000, MAX_HEAD_BYTES, 10**6])
@pytest.mark.parametrize("before", [b"", EARLIER, CHUNKED], ids=["first", "pipelined", "after chunks"])
@pytest.mark.parametrize("filler", ["value", "lines", "url"])
async def test_a_head_is_refused_from_one_byte_over_the_limit(filler, before, piece_size):
    earlier = [200] if before else []
    assert statuses(await answers(before + head_of(MAX_HEAD_BYTES, filler) + b"x", piece_size)) == [*earlier, 200]
    written = await answers(before + head_of(MAX_HEAD_BYTES + 1, filler), piece_size)
    assert (statuses(written), b"headers are over" in written) == ([*earlier, 400], True)


@pytest.mark.parametrize("piece_size", [1000, 10**6])
@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\n", CHUNKED.removesuffix(b"\r\n")], ids=["head", "trailers"])
async def test_white_space_counts_towards_the_limit(start, piece_size):
    assert b"headers are over" in await answers(start + b"x:" + b" " * 2 * MAX_HEAD_BYTES + b"y\r\n\r\n", piece_size)


@pytest.mark.parametrize("piece_size", [1, 2, 3, 7, 10**6])
async def test_a_body_that_looks_like_a_head_is_left_as_it_is(piece_size):
    body = b"a\r\n\r\n0\r\n\r\nGET / HTTP/1.1\r\nupgrade: h2c\r\n\r\n"
    offer = b"POST / HTTP/1.1\r\nconnection: upgrade\r\nUpgrade: h2c\r\n"
    sized = offer + b"Content-Length: %d\r\n\r\n%b" % (len(body), body)
    chunked = offer + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\ntrailer: 1\r\n\r\n" % (len(body), body)
    written = await answers(sized + chunked + b"\r\n" + sized + chunked, piece_size)
    assert (written.count(b"<%b>" % body), b"trailer" in written) == (4, False)


async def test_a_large_chunk_is_not_taken_for_a_head():
    body = b"x" * 4 * MAX_HEAD_BYTES
    assert body in await answers(CHUNKED.replace(b"2\r\n{}", b"%x\r\n%b" % (len(body), body)), 10**6)


async def test_reading_goes_on_when_a_pipelined_request_that_stopped_it_gets_its_turn():
    socket = open_socket()
    connection = protocol_factory(echo, set())()
    connection.connection_made(socket)
    begun = b"POST / HTTP/1.1\r\nx: %b\r\ncontent-length: 50000\r\n\r\n%b" % (b"x" * 40_000, bytes(40_000))
    connection.data_received(EARLIER + begun)
    socket.pause_reading.assert_called_once()
    socket.resume_reading.assert_not_called()
    await until(lambda: socket.resume_reading.called, timeout=2)
    connection.connection_lost(None)
