"""Traces as spreadsheets save them, and in their publishers' different units."""

import json

import pytest

from gateway.core.model import prefixes
from gateway.plan import traces
from gateway.plan.traffic import BYTES_PER_TOKEN, from_trace


def read(tmp_path, text):
    (tmp_path / "trace.csv").write_text(text, encoding="utf-8")
    return [request[:3] for request in traces.read(tmp_path / "trace.csv")]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffTIMESTAMP;ContextTokens;GeneratedTokens\r\n1970-01-01 00:01:00;1374;44\r\n;;\r\n",
        "timestamp\tcontexttokens\tgeneratedtokens\n1970-01-01 00:01:00\t1.374E+03\t44.0\n",
        "GeneratedTokens, TIMESTAMP, ContextTokens\n44, 1970-01-01T02:01:00+02:00, 1374\n",
    ],
)
def test_other_spellings_are_the_same_trace(tmp_path, text):
    assert read(tmp_path, text) == [(60, 1374, 44)]


@pytest.mark.parametrize("count", ["12.000", "1.5", "n/a", "NaN", "1,374"])
def test_a_doubtful_count_is_refused_with_its_line(tmp_path, count):
    with pytest.raises(traces.BadTrace, match=f"line 2: {count} is not a count"):
        read(tmp_path, f"TIMESTAMP;ContextTokens;GeneratedTokens\n2024-05-13 10:00:00;{count};44\n")


@pytest.mark.parametrize("time", ["1701011200123", "20240513", "2024-05-13", "61.5"])
def test_a_number_or_a_date_alone_is_no_time(tmp_path, time):
    with pytest.raises(traces.BadTrace, match=f"line 2: {time} is not a date with a time"):
        read(tmp_path, f"TIMESTAMP,ContextTokens,GeneratedTokens\n{time},10,44\n")


def read_lines(tmp_path, rows):
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return traces.read(tmp_path / "trace.jsonl")


def rows(step, start=0, block=512, clock="timestamp"):
    sizes = {"input_length": 4096, "output_length": 9, "hash_ids": list(range(4096 // block))}
    return [{clock: start + number * step, **sizes} for number in range(21)]


def test_bailians_trace_counts_seconds_and_small_blocks_and_names_its_sessions(tmp_path):
    def turn(chat, parent, at, hashes):
        sizes = {"input_length": 16 * len(hashes), "output_length": 9, "hash_ids": hashes}
        return {"chat_id": chat, "parent_chat_id": parent, "timestamp": at, **sizes}

    opening = list(range(70))
    turns = [turn(1, -1, 0, opening), turn(2, -1, 1.5, [0, 1, 99, *opening[3:]]), turn(3, 1, 60, list(range(200)))]
    first, stranger, again = from_trace(read_lines(tmp_path, turns), "chat", "a test").arrivals

    assert (stranger.at, again.at, first.session == again.session != stranger.session) == (1.5, 60, True)
    own, *others = (each.prefixes.blocks(each.prompt) for each in (first, stranger, again))
    assert [prefixes.length(prefixes.common(own, other)) // BYTES_PER_TOKEN for other in others] == [32, 70 * 16]


@pytest.mark.parametrize(
    ("lines", "block"),
    [(rows(3000), 512), (rows(3, clock="timestamp_s"), 512), (rows(3000, block=64, clock="timestamp_ms"), 64)],
)
def test_a_unit_that_is_known_is_taken_and_the_block_size_worked_out(tmp_path, lines, block):
    last = read_lines(tmp_path, lines)[-1]
    assert (last.at, last.block) == (60, block)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (rows(3), "21 requests would come in 0.1 s.*`timestamp_s`"),
        (rows(3_000_000), "would come in 60,000.0 s"),
        (rows(300.5), "line 2 has a fraction"),
        (rows(300, start=1_700_000_000), "seconds since 1970"),
        (rows(3000, block=16), "its blocks have 16 tokens"),
        (rows(3000) + rows(3000, block=16), "line 22: 256 `hash_ids` for 4096 tokens are not blocks of 512"),
        (rows(3000) + rows(3, clock="timestamp_s"), "line 22: its fields are not those of line 1"),
    ],
)
def test_a_unit_or_a_block_size_that_is_in_doubt_is_not_guessed(tmp_path, lines, cause):
    with pytest.raises(traces.BadTrace, match=cause):
        read_lines(tmp_path, lines)
