"""Reading a job's file, and putting its lines in order."""

import codecs
import gzip
import json
import random
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.jobs import order
from gateway.jobs.nouns import MAX_LINES
from gateway.jobs.reading import Reading, envelope_of
from tests.harness.jobs import CHAT_PATH, jsonl, line, lines


def read(data, piece=2**20, max_line_bytes=2**20):
    reading = Reading(CHAT_PATH, max_line_bytes)
    for start in range(0, len(data), piece):
        reading.feed(data[start : start + piece])
    reading.close()
    return reading


def id_at(data, entry):
    return envelope_of(data[entry.start : entry.start + entry.size]).custom_id


@given(
    texts=st.lists(st.text(max_size=20), min_size=1, max_size=5),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    blanks=st.integers(0, 2),
    bom=st.booleans(),
    piece=st.integers(1, 300),
)
def test_lines_are_found_and_numbered_however_the_file_was_saved_and_cut(texts, ending, blanks, bom, piece):
    rows = [json.dumps(line(f"line-{number}", text), ensure_ascii=False) for number, text in enumerate(texts)]
    data = codecs.BOM_UTF8 * bom + (ending + f" {ending}" * blanks).join([*rows, "{oops"]).encode()
    reading = read(data, piece)
    assert [id_at(data, entry) for entry in reading.by_model["chat"]] == [f"line-{n}" for n in range(len(texts))]
    assert [(each.code, each.line) for each in reading.problems] == [
        ("invalid_json_line", len(rows) * (1 + blanks) + 1)
    ]


@given(st.binary(max_size=200))
def test_any_bytes_get_a_problem_and_no_exception(data):
    assert read(data).problems


@pytest.mark.parametrize(
    ("second", "code", "param"),
    [
        (line("a"), "duplicate_custom_id", "custom_id"),
        (line("b", stream=True), "streaming_unsupported", "body.stream"),
        (line("b") | {"url": "/v1/embeddings"}, "invalid_url", "url"),
        (line("b") | {"method": "GET"}, "invalid_request", "method"),
        (line(7), "invalid_request", "custom_id"),
        (line("b") | {"body": "SECRET"}, "invalid_request", "body"),
        (line("b") | {"body": {"messages": []}}, "missing_required_parameter", "body.model"),
        ({"url": CHAT_PATH, "body": {}}, "missing_required_parameter", "custom_id"),
        (line("b", model="a\0b"), "model_not_found", "body.model"),
        (line("b", deep=json.loads("[" * 200 + "]" * 200)), "invalid_json_line", None),
        ("SECRET", "invalid_request", None),
    ],
)
def test_a_bad_line_is_named_and_not_quoted(second, code, param):
    (problem,) = read(jsonl([line("a"), second, line("c")])).problems
    assert (problem.code, problem.line, problem.param) == (code, 2, param)
    assert "SECRET" not in problem.message


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (json.dumps(lines(3)).encode(), "JSON array"),
        (json.dumps(lines(3), indent=2).encode(), "JSON array"),
        (json.dumps(line("a"), indent=2).encode(), "several lines"),
        (b"id,prompt\r\n1,Hello\r\n", "CSV"),
        (codecs.BOM_UTF8 + b"id;prompt\n1;Hello\n", "CSV"),
        (jsonl(lines(3)).decode().encode("utf-16"), "UTF-16"),
        (json.dumps(line("a", "Müller"), ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        (gzip.compress(jsonl(lines(3))), "compressed"),
        (b"\n \n", "no requests"),
        pytest.param(b"\n" * 600_000, "few blank lines", id="blank"),
        (jsonl([line("a", "x" * 5000), line("b")]), "over the limit of 2000 bytes"),
    ],
)
def test_a_file_of_another_kind_gets_one_message_that_says_so(data, words):
    (problem,) = read(data, piece=1000, max_line_bytes=2000).problems
    assert words in problem.message


def test_a_file_may_have_so_many_lines_and_no_more():
    reading = read(jsonl(lines(MAX_LINES + 2)))
    assert len(reading.by_model["chat"]) == MAX_LINES
    assert [problem.line for problem in reading.problems] == [MAX_LINES + 1]


def runs_of(rows):
    random.Random(0).shuffle(rows)
    data = jsonl(rows)
    ordered = order.in_order(read(data).by_model["chat"])
    assert sorted(id_at(data, each) for each in ordered) == sorted(row["custom_id"] for row in rows)
    return [[(id_at(data, each), each) for each in run] for _, run in groupby(ordered, lambda each: each.run)]


@pytest.mark.parametrize("instructions", [0, 300, 6000])
def test_each_document_is_a_run_whatever_they_all_begin_with(instructions):
    rows = [
        line(f"{document}/{question}", "i" * instructions + f"{document} " * 2000 + f"{question}?" * 100)
        for document in range(10, 30)
        for question in range(5)
    ]
    runs = runs_of(rows)
    assert [(len(run), len({name.split("/")[0] for name, _ in run})) for run in runs] == [(5, 1)] * 20
    for (_, first), *others in runs:
        assert instructions + 6000 - 128 <= first.fork <= instructions + 6000
        assert first.new_bytes > 6000 and all(other.new_bytes < 400 for _, other in others)


def test_lines_that_share_little_run_apart_and_very_many_that_share_much_are_spread():
    assert {len(run) for run in runs_of(lines(50, "i" * 500))} == {1}
    assert [len(run) for run in runs_of(lines(150, "i" * 5000))] == [64, 64, 22]
