"""pacelane plan"""

import json
import time
from contextlib import closing
from html import escape
from html.parser import HTMLParser

import msgspec
import pytest

from gateway.telemetry.history.database import FILE_NAME, Database
from tests.cli.running import pacelane, routes_file
from tests.plan.paper import lane
from tests.plan.test_recorded import served

MARKUP = "<img src=x onerror=alert(1)>[/b]"
HEADING = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
DECLARED = lane(0, speed={"decode": 50, "prefill": 1000}, slots=1)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    routes_file(tmp_path, lanes={"a": DECLARED}, routes={"chat": {"lanes": ["a"], "start_within": 1}})
    # They come in pairs, and take 1.6 s each.
    rows = (f"2024-05-10 00:00:{4 * (number // 2):02},100,76\n" for number in range(30))
    (tmp_path / "trace.csv").write_text(HEADING + "".join(rows))
    return lambda *arguments: pacelane("plan", "--state-dir", tmp_path, *arguments)


async def test_the_table_sets_the_fleets_side_by_side_and_says_what_is_assumed(plan):
    result = await plan("--trace", "trace.csv", "--add-lane", "a")

    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert {"Good requests 50.0% 100.0%", "Held most by no free slot nothing"} <= set(lines)
    assert "simulated" in result.stdout and "The profile of a is thin: it has no profile" in result.stdout
    assert result.stderr == ""


async def test_another_file_sets_the_terms(plan, tmp_path):
    (tmp_path / "new").mkdir()
    other = routes_file(tmp_path / "new", lanes={"a": DECLARED}, routes={"chat": {"lanes": ["a"], "start_within": 60}})
    figures = json.loads((await plan("--trace", "trace.csv", "--with", other, "--json")).stdout)

    assert (figures["simulated"], figures["today"]["good"], figures["changed"]["good"]) == (True, 0.5, 1)


async def test_the_history_is_read_while_it_is_open_for_writing(plan, tmp_path):
    records = [served(time.time() - 3600 * hours) for hours in (30, 5, 4, 1)]
    database = Database.open(tmp_path)
    database.write((record, msgspec.json.encode(record)) for record in records)
    for period, count in {(): 3, ("--since", "2d"): 4, ("--until", "2h"): 2}.items():
        assert json.loads((await plan(*period, "--json")).stdout)["today"]["requests"] == count
    assert "no answered request in that time" in (await plan("--since", "1m")).stderr
    database.close()


async def test_a_damaged_history_is_named(plan, tmp_path):
    (tmp_path / FILE_NAME).write_text("This is no database. " * 100)
    result = await plan()

    assert result.exit_code == 1 and "cannot be read" in result.stderr


async def test_the_page_has_charts_and_nothing_from_outside_and_names_stay_text(plan, tmp_path):
    routes_file(tmp_path, lanes={MARKUP: DECLARED}, routes={"chat": {"lanes": [MARKUP], "start_within": 1}})
    result = await plan("--trace", "trace.csv", "--add-lane", MARKUP, "--search", "floor", "--html", "plan.html")
    tags, attributes, words = [], set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.append(tag), attributes.update(dict(pairs)))
    parser.handle_data = words.append
    parser.feed((tmp_path / "plan.html").read_text())

    assert tags.count("svg") == 4 and not {"img", "script", "link"} & set(tags) and not {"src", "href"} & attributes
    assert f"1 more like {MARKUP}" in "".join(words) and f"1 more like {MARKUP}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "There is no history"),
        ("--since soon", "a span such as"),
        ("--since 1h --until 2h", "must be later"),
        ("--trace trace.csv --since 1h", "for the history"),
        ("--trace trace.csv --route chta", "did you mean `chat`"),
        ("--trace trace.csv --add-lane b", "no lane `b`"),
        ("--trace trace.csv --load nan", "finite"),
        ("--trace trace.csv --load 1e9", "shorter stretch"),
        ("--trace trace.csv --load 1e-9", "no request is left"),
        ("--trace trace.csv --good 90", "for a search"),
        ("--trace trace.csv --search floor --floor 3", "leave out --floor"),
        ("--trace trace.csv --html nowhere/plan.html", "no folder nowhere"),
        ("--trace routes.yaml", "neither .csv nor .jsonl"),
    ],
)
async def test_a_mistake_is_refused_with_its_cause(plan, arguments, cause):
    result = await plan(*arguments.split())

    assert result.exit_code and cause in result.stderr


async def test_a_lane_with_no_known_speed_is_refused_if_the_traffic_needs_it(plan, tmp_path):
    routes = {"chat": {"lanes": ["a"], "fallback": ["b"]}, "other": {"lanes": ["b"]}}
    routes_file(tmp_path, lanes={"a": DECLARED, "b": lane(1)}, routes=routes)

    assert (await plan("--trace", "trace.csv", "--route", "chat")).exit_code == 0
    assert "`b` has no saved profile" in (await plan("--trace", "trace.csv", "--route", "other")).stderr


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ("--add-lane a", "With 1 more like a, 100.0% of requests would be good, against 50.0% today."),
        ("--load 1", "On today's fleet, 50.0% of requests would be good."),
        ("--add-lane a --search floor", "With 1 more like a, the highest floor that keeps 95% of requests good is"),
    ],
)
async def test_the_page_and_the_table_open_with_the_answer(plan, tmp_path, arguments, answer):
    result = await plan("--trace", "trace.csv", "--html", "plan.html", *arguments.split())

    assert result.stdout.startswith(answer)
    assert f"<body>\n<h1>{escape(answer)}" in (tmp_path / "plan.html").read_text()


async def test_the_recording_is_shown_beside_its_replay(plan, tmp_path):
    records = [
        served(time.time() - 600 + 10 * number, good=number > 0, first_token=0.75, seconds=2) for number in range(4)
    ]
    with closing(Database.open(tmp_path)) as database:
        database.write((record, msgspec.json.encode(record)) for record in records)
    result = await plan("--add-lane", "a", "--html", "plan.html")

    lines = {" ".join(line.split()) for line in result.stdout.splitlines()}
    assert "against 100.0% today (75.0% as recorded)." in result.stdout
    assert {"Recorded Today Changed", "Good requests 75.0% 100.0% 100.0%"} <= lines
    assert any(line.startswith("Wait for the first token, p95 0.75 s") for line in lines)
    assert "<title>Recorded: 75% at" in (tmp_path / "plan.html").read_text()
