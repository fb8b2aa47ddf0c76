"""What cache misses cost is shown in usage, metrics and the commands, and a client that causes them is a finding."""

import asyncio
import csv
import io
import json

import pytest

from gateway.cli import usage
from gateway.telemetry import changing_prompts
from gateway.telemetry.changing_prompts import LEAST_MISSES, QUIET_REQUESTS, QUIET_SECONDS, ChangingPrompts
from gateway.telemetry.history.usage import TOTALS, UsageBook
from gateway.telemetry.record import Attempt, CacheMiss, Record
from tests.cli.running import pacelane
from tests.harness import chat_config
from tests.harness.misses import ask_with_the_time

KEYS = {"tax": {"key": "tax-secret"}, "ops": {"key": "ops-secret", "admin": True}}
TAX, OPS = ({"authorization": f"Bearer {name}-secret"} for name in KEYS)
RELEASED_COLUMNS = (
    "key,requests,errors,prompt_tokens,completion_tokens,floors,floors_kept,starts,starts_kept,judged,good,wait"
)


@pytest.fixture
async def gateway(engines, serve):
    config = chat_config({"url": await engines(), "speed": {"decode": 200, "prefill": 5000}}, keys=KEYS)
    gateway = await serve(config, headers=OPS)
    await gateway.until_state("a", "up")
    return gateway


async def misses(gateway, count):
    """The records of that many, and their tokens and seconds."""
    _, *records = [await ask_with_the_time(gateway, hour, headers=TAX) for hour in range(count + 1)]
    tokens, seconds = (sum(record["cache_miss"][name] for record in records) for name in ("tokens", "seconds"))
    assert tokens > 0 < seconds
    return records, tokens, seconds


async def findings(gateway):
    return [each for each in (await gateway.status())["findings"] if each["code"] == "prompt_changes"]


async def test_usage_metrics_and_the_commands_agree_with_the_records(gateway):
    records, tokens, seconds = await misses(gateway, LEAST_MISSES)

    async def run(*arguments):
        result = await pacelane(*arguments, "--url", gateway.url, "--key", "ops-secret")
        assert result.exit_code == 0, result.output
        return result.stdout

    for name, total in (("cache_miss_tokens", tokens), ("cache_miss_seconds", seconds)):
        lost = pytest.approx(total, abs=0.001)
        assert await gateway.metric(f"pacelane_{name}_total", route="chat", lane="a", cause="changed") == lost
        assert [row[name] for row in json.loads(await run("usage", "--json"))["usage"]] == [lost]
        assert [float(row[name]) for row in csv.DictReader(io.StringIO(await run("usage", "--csv")))] == [lost]
    assert (await run("usage")).split()[-3:] == [f"{tokens:,}", f"{seconds:.1f}", "s"]
    assert (await run("requests")).count("read again (changed)") == LEAST_MISSES
    assert "as the client changed the message at index 1" in await run("requests", records[0]["id"])
    assert "warning: route chat: key tax keeps changing" in await run("status")


@pytest.mark.virtual_clock
@pytest.mark.parametrize("cure", ["it is mended", "it goes away"])
async def test_a_finding_comes_after_repeated_changes_and_clears_when_they_stop(gateway, cure):
    _, tokens, seconds = await misses(gateway, LEAST_MISSES - 1)
    assert not await findings(gateway)
    last = (await ask_with_the_time(gateway, 12, headers=TAX))["cache_miss"]
    (finding,) = await findings(gateway)
    assert (finding["lane"], finding["warning"]) == ("route chat", True)
    lost = f"{tokens + last['tokens']:,} tokens read again, in about {seconds + last['seconds']:.1f} s"
    assert all(part in finding["message"] for part in ("key tax", "index 1", lost, "docs/clients.md")), finding
    status = json.dumps(await gateway.status())
    assert not any(text in status for text in ("zq7clause", "o'clock", "tax-secret"))

    if cure == "it is mended":
        for _ in range(QUIET_REQUESTS):
            assert await findings(gateway)
            await ask_with_the_time(gateway, 12, headers=TAX)
    else:
        await asyncio.sleep(QUIET_SECONDS + 1)
    assert not await findings(gateway)


@pytest.mark.virtual_clock
async def test_status_has_a_caches_capacity_once_it_is_known(engines, serve):
    lanes = [await engines(dialect=dialect) for dialect in ("llama.cpp", "vllm")]
    gateway = await serve(chat_config(lanes[0], {"url": lanes[1], "context_pool": 9000}))
    for name in "ab":
        await gateway.until_state(name, "up")
    assert [lane["cache"] for lane in (await gateway.status())["lanes"]] == [{"capacity": None}, {"capacity": 9000}]


def missed(cause="changed", **fields):
    return Record("req_1", "chat/completions", route="chat", cache_miss=CacheMiss(cause, 500, None, 2), **fields)


@pytest.mark.parametrize("record", [missed("evicted"), missed(trimmed=2), missed(error="lane_failed")])
def test_a_client_is_not_blamed_for_what_it_did_not_do(record):
    prompts = ChangingPrompts()
    for _ in range(LEAST_MISSES):
        prompts.add(record)
    assert not prompts.findings()


@pytest.mark.parametrize("limit", ["MOST_CLIENTS", "MOST_FINDINGS"])
def test_only_so_many_clients_are_kept_and_shown(monkeypatch, limit):
    monkeypatch.setattr(changing_prompts, limit, 2)
    prompts = ChangingPrompts()
    for number in range(5):
        for _ in range(LEAST_MISSES + number):
            prompts.add(missed(key=f"team{number}"))
    assert [finding.message.split()[1] for finding in prompts.findings()] == ["team4", "team3"]


def test_usage_counts_each_attempt_whose_lane_read_the_prompt():
    def attempt(**fields):
        return Attempt("a", "llamacpp", "m", "chat", cache_miss=CacheMiss("moved", 500, None, 2), **fields)

    attempts = [attempt(outcome="ok", aside=True), attempt(outcome="lane_failed"), attempt(outcome="ok")]
    (row,) = UsageBook().add(Record("req_1", "chat/completions", attempts=attempts, read_again=77))
    assert (row.cache_miss_tokens, row.cache_miss_seconds) == (1000, 4)


def test_the_line_for_a_terminal_has_the_cause():
    assert "500 tokens read again in about 2.0 s, as another lane had them" in missed("moved").describe()


@pytest.mark.parametrize("mark", ["", ",incomplete"])
def test_csv_columns_stay_where_they_were_released(mark):
    heading, line = usage._csv(["key"], [dict.fromkeys(TOTALS, 1) | {"key": "tax"}], bool(mark)).decode().split()
    assert heading == f"{RELEASED_COLUMNS},cache_miss_tokens,cache_miss_seconds{mark}"
    assert line.split(",")[-1] == ('"yes"' if mark else "1")
