"""Events come out the same however their bytes are split, ended or padded."""

import time
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.protocols import sse
from gateway.protocols.errors import BadReply
from gateway.protocols.sse import EventReader, frame

DATA = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), min_size=1, max_size=12).map(str.encode)
EVENTS = st.lists(st.tuples(st.sampled_from([b"", b"message_stop", b"response.created"]), DATA), max_size=5)
JUNK = st.sampled_from(
    [b"", b":\n", b": ping\n", b"id: 7\n", b"retry: 10\n", b"stray: text\n", b'{"ok": 1}\n', b"\xff\xfe\n"]
)
ENDINGS = st.sampled_from([b"\n", b"\r\n", b"\r"])
SCRAPS = [b"data: ", b"data:", b"event: e", b"error: ", b"\n", b"\n\n", b"\r", b"\r\n", b"x", b":", b"\xef\xbb\xbf"]


def read(*chunks):
    reader = EventReader()
    return [event for chunk in chunks if chunk for event in reader.feed(chunk)] + reader.close()


def split(data, raw):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(raw)), max_size=8)))
    return [raw[start:end] for start, end in pairwise([0, *cuts, len(raw)])]


@given(EVENTS, ENDINGS, JUNK, st.booleans(), st.data())
def test_any_split_ending_and_junk_give_the_events_that_were_sent(events, ending, junk, marked, data):
    raw = b"".join(junk + frame(text, name) + junk for name, text in events).replace(b"\n", ending)
    raw = b"\xef\xbb\xbf" * marked + raw
    assert read(*split(data, raw)) == events
    assert read(*(bytes([byte]) for byte in raw)) == events


@given(EVENTS)
def test_a_whole_event_is_given_without_waiting_for_more(events):
    reader = EventReader()
    assert [reader.feed(frame(text, name)) for name, text in events] == [[event] for event in events]


@given(st.lists(st.sampled_from([*SCRAPS, b"data: x\n\n"]) | st.binary(max_size=3), max_size=30))
def test_even_nonsense_reads_the_same_whole_as_in_pieces(pieces):
    events = read(*pieces)
    assert events == read(b"".join(pieces))
    assert not any(b"\n" in part or b"\r" in part for event in events for part in event)


@pytest.mark.parametrize(
    ("raw", "events"),
    [
        (b"data:{}\n\n", [(b"", b"{}")]),
        (b'data: {"a":\ndata: 1}\n\n', [(b"", b'{"a": 1}')]),
        (b"data: [DONE]", [(b"", b"[DONE]")]),
        (b"data: 1\nevent: late\n\ndata: 2\n\n", [(b"late", b"1"), (b"", b"2")]),
        (b"event: empty\n\ndata: 1\n\n", [(b"", b"1")]),
        (b'error: {"code":500}\n\n', [(b"error", b'{"code":500}')]),
        ("data: a\u2028b\x85c\x0cd\n\n".encode(), [(b"", "a\u2028b\x85c\x0cd".encode())]),
    ],
    ids=["no space", "two lines", "no ending", "name last", "name alone", "old error", "other line breaks"],
)
def test_forms_that_servers_use(raw, events):
    assert read(raw) == events


def test_a_huge_event_in_small_pieces_is_not_scanned_again_for_each():
    pieces = [b"data: ", *[b"x" * 1024] * 16 * 1024, b"\n\n"]
    started = time.process_time()
    ((_, data),) = read(*pieces)
    assert len(data) == 16 * 2**20
    assert time.process_time() - started < 3  # scanning it again would touch 137 GB


@pytest.mark.parametrize("piece", [b"x" * 100, b"data: " + b"x" * 100 + b"\n"], ids=["one line", "many lines"])
def test_an_endless_event_is_a_fault(monkeypatch, piece):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1000)
    assert len(read(*[frame(b"x" * 100)[:-1], b"\n"] * 50)) == 50
    with pytest.raises(BadReply, match="1000 bytes"):
        read(*[piece] * 50)
