"""Each benchmark still runs, at its smallest. Speeds are not judged here."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from bench import pods, soak
from bench.load import Stream
from bench.overload import Result, best_caps, summarise
from gateway.simulator import Engine, Script, clock
from scripts.testing import require
from tests.harness import CHAT, Client, chunk, sse


def benchmark(name, *flags):
    """The rows of its tables, as lists of cells."""
    command = [sys.executable, "-m", f"bench.{name}", "--quick", *map(str, flags)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Machine: " in result.stdout
    return [line[2:-2].split(" | ") for line in result.stdout.splitlines() if line.startswith("| ")]


def test_floor_compares_three_proxies_and_draws_them(tmp_path):
    require("haproxy")
    rows = benchmark("floor", "--scenario", "chat", "--clients", 1, "--seconds", 0.2, "--chart", tmp_path / "chart.svg")

    ours, capped, uncapped = (row[1] for row in rows[2:])
    assert (ours, uncapped) == ("Pacelane", "HAProxy, uncapped") and "≤" in capped
    texts = list(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {ours, capped, uncapped} <= set(texts) and any("simulated" in text for text in texts)


def test_overhead_gets_whole_replies_through_each_proxy():
    require("nginx")
    if len(psutil.Process().cpu_affinity()) < 2:
        pytest.skip("the proxy needs a core of its own")
    assert ["100 streams at once: whole within 30 s", "100", "100"] in benchmark("overhead", "--beside", "nginx")


def test_growth_gives_a_ratio_for_each_case():
    assert sum(row[-1].endswith("×") for row in benchmark("growth", "--content", "images")) == 4 + 3


def test_jobs_gives_the_cost_of_a_line_for_one_job_and_for_several():
    assert [row[0] for row in benchmark("jobs")[2:] if float(row[-1]) > 0] == ["1", "3"]


def test_history_times_both_commands_from_both_sources():
    rows = benchmark("history", "--records", 500)[2:]
    assert {row[0].strip("`").split()[0] for row in rows} == {"usage", "requests"}
    assert all(int(lines) > 1 and float(gateway) > 0 and float(file) > 0 for _, lines, gateway, file in rows)


def test_soak_sends_as_many_requests_as_it_is_told_and_leaves_nothing_over():
    *_, after = benchmark("soak", "--requests", 80)
    assert after[:2] == ["After", "80"]


@pytest.mark.parametrize(
    ("events", "outcome"),
    [
        ([chunk(content="w0"), chunk("stop", content=" w1"), "[DONE]"], "whole"),
        ([chunk(content="w0"), {"error": {"code": "lane_failed"}}], "lane_failed"),
        ([chunk(content="w1"), {"error": {"code": "lane_failed"}}], "broken"),
        ([chunk(content="w0"), {"error": {"code": "internal_error"}}], "broken"),
        ([chunk("stop", content="w0"), "[DONE]"], "broken"),
        ([chunk(content="w0"), chunk(content=" w1")], "broken"),
    ],
)
async def test_soak_takes_only_the_exact_answer_or_a_part_of_it_with_an_explicit_error(events, outcome):
    async with Engine(scripts={CHAT: Script([sse(*events)])}) as engine, Client(engine.url) as client:
        assert soak.outcome_of(await client.chat("chat", stream=True), tokens=2) == outcome


def test_a_failed_request_keeps_no_floor_and_adds_no_throughput():
    body = sse(chunk(content="w0"), chunk(content=" w1"), chunk("stop", content=" w2"), "[DONE]")
    fast, slow, cut = Stream(3, 0, 1, 2, True, body), Stream(3, 0, 8, 12, True, body), Stream(3, 0, 1, 2, False, body)

    result = summarise("proxy", [fast, slow, cut], floor=1, seconds=10)

    assert (result.kept, result.throughput) == (1 / 3, (3 + 2) / 10)  # `slow` had two tokens when the time was up


def test_the_best_caps_keep_the_floor_first_and_are_fastest_second():
    caps = [Result("", 100, kept, throughput, 0, 0) for kept, throughput in ((1, 10), (0.99, 20), (0.9, 30), (0.5, 40))]
    assert (best_caps(caps), best_caps(caps[2:])) == (caps[1], caps[2])


def test_pods():
    result = clock.run(pods.measure(discover=True, killed_at_once=True, seconds=4))
    assert result.whole == result.requests > 0


def test_review_gets_every_contender_to_the_end_of_its_job():
    require("haproxy")
    ours, *theirs = benchmark("review", "--beside", "HAProxy")[2:]
    assert ours[0] == "Pacelane" and len(theirs) == 7
    assert all(float(row[1].replace(",", "")) > 0 for row in (ours, *theirs))


def test_interfaces_gets_an_answer_from_each():
    times = {row[0]: row[-1] for row in benchmark("interfaces")}
    assert all(float(times[name].replace(",", "")) > 0 for name in ("Messages", "Speech", "`/metrics`", "`status`"))
