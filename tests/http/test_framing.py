"""The limit on a request's head is exact, however its bytes arrive."""

import pytest

from gateway.http.framing import MAX_HEAD_BYTES, BadRequest, RequestSplitter

EARLIER = b"POST /a HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}"


def head_of(size, filler):
    start, end = b"GET /b HTTP/1.1\r\n", b"cookie: a\r\n\r\n"
    room = size - len(start) - len(end)
    if filler == "url":
        return start.replace(b"/b", b"/b" + b"b" * room) + end
    lines = b"x: y\r\n" * (room // 6) if filler == "lines" else b""
    return start + lines + end.replace(b" a", b" a" + b"a" * (room - len(lines)))


def heads_passed(data, piece_size):
    heads = []
    splitter = RequestSplitter(lambda _version, head: heads.append(head), lambda _body: None)
    for start in range(0, len(data), piece_size):
        splitter.feed(data[start : start + piece_size])
    return heads


@pytest.mark.parametrize("piece_size", [1000, MAX_HEAD_BYTES, 10**6])
@pytest.mark.parametrize("before", [b"", EARLIER], ids=["first", "pipelined"])
@pytest.mark.parametrize("filler", ["value", "lines", "url"])
def test_a_head_is_refused_from_one_byte_over_the_limit(filler, before, piece_size):
    largest = head_of(MAX_HEAD_BYTES, filler)
    assert heads_passed(before + largest, piece_size)[-1] == largest
    with pytest.raises(BadRequest, match="headers are over"):
        heads_passed(before + head_of(MAX_HEAD_BYTES + 1, filler), piece_size)


@pytest.mark.parametrize("piece_size", [1000, 10**6])
def test_white_space_counts_towards_the_limit(piece_size):
    with pytest.raises(BadRequest, match="headers are over"):
        heads_passed(b"GET / HTTP/1.1\r\nx:" + b" " * MAX_HEAD_BYTES + b"y\r\n\r\n", piece_size)
