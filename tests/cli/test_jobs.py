"""`pacelane jobs`, with a key that is not an admin's."""

import asyncio
import json
import signal
import stat
import sys
from contextlib import asynccontextmanager
from uuid import uuid4

import pytest

from gateway.simulator import Fault
from tests.cli.running import dead_url, pacelane
from tests.harness import chat_config, jobs, until

HELD = "Held"  # in the prompt of a line that the engine does not finish until it is released


def echo(body):
    return body["messages"][-1]["content"]


class Desk:
    """A user with a file of requests. The key is new, so it has no jobs from the tests before."""

    def __init__(self, directory):
        self.key = uuid4().hex
        self.keys = {"ops": {"key": "ops-key", "admin": True}, f"user-{self.key[:8]}": {"key": self.key}}
        self.headers = {"authorization": f"Bearer {self.key}"}
        self.input, self.output = directory / "work.jsonl", directory / "work.results.jsonl"
        self.engine = self.gateway = None

    def write(self, lines):
        self.input.write_bytes(jobs.jsonl(lines))

    def write_with_first_held(self):
        self.engine.fault = Fault("pause", marker=HELD)
        self.write([jobs.line("held", HELD), *jobs.lines(2)])

    def arguments(self, *arguments):
        return ["jobs", *arguments, "--url", self.gateway.url, "--key", self.key]

    async def command(self, *arguments):
        return await pacelane(*self.arguments(*arguments))

    async def run(self, *flags):
        return await self.command("run", self.input, *flags)

    @asynccontextmanager
    async def running(self):
        """`run` as a process, and its job, once all but the held line have been answered."""
        arguments = self.arguments("run", self.input)
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "gateway", *arguments, stderr=asyncio.subprocess.PIPE
        )
        try:
            await read_until(process, "Ctrl-C leaves it running")
            [job] = await self.listed("batches")
            yield process, await jobs.until_answered(self.gateway, job, 2, self.headers)
        finally:
            if process.returncode is None:
                process.kill()
            await process.wait()

    async def listed(self, collection):
        return (await self.gateway.get(f"/v1/{collection}", self.headers)).json["data"]

    async def delete(self, file_id):
        async with self.gateway.open("DELETE", f"/v1/files/{file_id}", headers=self.headers) as reply:
            assert reply.status == 200

    def results(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def ids(self):
        return [result["custom_id"] for result in self.results()]


async def read_until(process, words):
    await asyncio.wait_for(process.stderr.readuntil(words.encode()), 60)


@pytest.fixture
async def desk(tmp_path, engines, front):
    desk = Desk(tmp_path)
    desk.engine = await engines(answer=echo)
    desk.gateway = await front(desk.engine, keys=desk.keys)
    await jobs.until_store(desk.gateway, desk.headers)
    desk.write(jobs.lines(3))
    return desk


async def test_results_are_private_and_in_the_order_of_the_input(desk):
    lines = jobs.lines(12)[::-1]
    desk.write(lines)

    result = await desk.run("--window", "3d", "--tag", "Smith v Jones")

    assert (result.exit_code, result.stdout) == (0, ""), result.output
    assert desk.ids() == [line["custom_id"] for line in lines]
    answers = [each["response"]["body"]["choices"][0]["message"]["content"] for each in desk.results()]
    assert answers == [echo(line["body"]) for line in lines]
    assert stat.S_IMODE(desk.output.stat().st_mode) == 0o600
    assert {path for path in desk.input.parent.iterdir() if path.is_file()} == {desk.input, desk.output}
    [job] = await desk.listed("batches")
    assert (job["completion_window"], job["metadata"]["tag"]) == ("3d", "Smith v Jones")


@pytest.mark.parametrize("ending", [b"\r\n\r\n", b"\r"])
async def test_the_order_holds_for_whatever_the_gateway_takes(desk, ending):
    lines = [jobs.line("fail", "Bad"), jobs.line("half an emoji \ud83d"), jobs.line("last")]
    desk.engine.fault = Fault("status", status=400, marker="Bad")
    desk.input.write_bytes(b"\xef\xbb\xbf" + jobs.jsonl(lines).replace(b"\n", ending))

    result = await desk.run("--output", "-")

    assert [json.loads(line)["custom_id"][:4] for line in result.stdout.splitlines()] == ["fail", "half", "last"]


async def test_the_endpoint_is_that_of_the_lines(desk):
    desk.write([{"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {"model": "chat", "input": "x"}}])

    assert (await desk.run()).exit_code == 0
    assert desk.results()[0]["response"]["body"]["data"][0]["embedding"]


async def test_a_failed_line_keeps_its_place_and_fails_the_command(desk):
    desk.engine.fault = Fault("status", status=400, marker="Question 1")

    result = await desk.run()

    assert result.exit_code == 1 and "1 of 3 lines failed" in result.stderr
    assert [each["response"]["status_code"] for each in desk.results()] == [200, 400, 200]


async def test_after_ctrl_c_the_same_command_comes_back_to_the_job(desk):
    desk.write_with_first_held()
    async with desk.running() as (process, job):
        process.send_signal(signal.SIGINT)
        await read_until(process, f"pacelane jobs cancel {job['id']}")
        assert await process.wait() == 130
    assert not desk.output.exists()
    desk.engine.fault.release()

    result = await desk.run()

    assert result.exit_code == 0 and f"already has the job {job['id']}" in result.stderr
    assert desk.ids() == ["held", "line-0", "line-1"]
    assert len(await desk.listed("batches")) == 1


async def test_it_waits_for_a_gateway_that_was_killed(tmp_path, engines, serve):
    desk = Desk(tmp_path)
    desk.engine = await engines()
    desk.gateway = await serve(chat_config(desk.engine, keys=desk.keys))
    desk.write_with_first_held()

    async with desk.running() as (process, _):
        desk.gateway.process.kill()
        await read_until(process, "Waiting for the gateway")
        await desk.gateway.exited()
        desk.engine.fault.release()
        await desk.gateway.start()
        await until(lambda: process.returncode is not None, timeout=90)

    assert process.returncode == 0
    assert desk.ids() == ["held", "line-0", "line-1"]


async def test_results_so_far_are_fetched_and_later_completed(desk):
    desk.write_with_first_held()
    job = await jobs.submit(desk.gateway, desk.input.read_bytes(), desk.headers)
    await jobs.until_answered(desk.gateway, job, 2, desk.headers)

    early = await desk.command("fetch", job["id"], "-o", desk.output)
    assert early.exit_code == 1 and "no result for 1 of 3 lines. The job is still running." in early.stderr
    assert desk.ids() == ["line-0", "line-1"]

    desk.engine.fault.release()
    await jobs.ended(desk.gateway, job, desk.headers)
    assert (await desk.command("fetch", job["id"], "-o", desk.output)).exit_code == 0
    assert desk.ids() == ["held", "line-0", "line-1"]


async def test_a_fetch_says_when_the_order_has_been_lost(desk):
    await desk.run()
    [job] = await desk.listed("batches")
    await desk.delete(job["input_file_id"])

    result = await desk.command("fetch", job["id"], "-o", "-")

    assert result.exit_code == 0 and "input has been deleted" in result.stderr
    assert sorted(result.stdout_bytes.splitlines()) == sorted(desk.output.read_bytes().splitlines())


async def test_results_that_the_gateway_has_lost_stay_in_the_file(desk):
    await desk.run()
    [job] = await desk.listed("batches")
    await desk.delete(job["output_file_id"])

    result = await desk.run("--overwrite")

    assert result.exit_code == 1 and "no result for 3 of 3 lines" in result.stderr
    assert len(desk.ids()) == 3


async def test_a_cancelled_job_gives_what_it_had(desk):
    desk.write_with_first_held()
    async with desk.running() as (process, job):
        cancelled = await desk.command("cancel", job["id"])
        await read_until(process, "The job is cancelled.")
        assert await process.wait() == 1

    assert cancelled.exit_code == 0 and "is cancelled, after 2 lines" in cancelled.stdout
    assert desk.ids() == ["line-0", "line-1"]


async def test_results_are_replaced_by_another_jobs_only_on_request(desk):
    await desk.run()
    first = desk.output.read_bytes()
    assert (await desk.run()).exit_code == 0

    refused = await desk.run("--again")
    assert refused.exit_code == 1 and "--overwrite" in refused.stderr
    assert (desk.output.read_bytes(), len(await desk.listed("batches"))) == (first, 1)

    assert (await desk.run("--again", "--overwrite")).exit_code == 0
    assert desk.output.read_bytes() != first and len(await desk.listed("batches")) == 2


async def test_a_changed_file_is_a_new_job(desk):
    await desk.run()
    desk.write(jobs.lines(4))

    assert (await desk.run("--overwrite")).exit_code == 0
    assert len(desk.ids()) == 4


@pytest.mark.parametrize(("output", "words"), [("work.jsonl", "is the input"), ("no/such.jsonl", "cannot be written")])
async def test_a_bad_output_is_refused_before_anything_is_sent(desk, output, words):
    result = await desk.run("--overwrite", "-o", desk.input.parent / output)

    assert result.exit_code == 1 and words in result.stderr
    assert desk.input.read_bytes() == jobs.jsonl(jobs.lines(3))
    assert await desk.listed("files") == []


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        (jobs.jsonl(jobs.lines(1)) + b"\n{oops\n", [], "Line 3: "),
        (jobs.jsonl([jobs.line("a", model="nonesuch")]), [], "Line 1: "),
        (json.dumps(jobs.lines(2), indent=2).encode(), [], "array"),
        (b"\n" + jobs.jsonl([jobs.line("a") | {"url": "/v1/chat"}]), [], "The `url` of work.jsonl, line 2: "),
        (jobs.jsonl(jobs.lines(1)), ["--window", "soon"], "--window: "),
    ],
    ids=["json", "model", "array", "url", "window"],
)
async def test_a_mistake_is_named_and_leaves_no_text_behind(desk, content, flags, words):
    desk.input.write_bytes(content)

    result = await desk.run(*flags)

    assert result.exit_code == 1 and words in result.stderr, result.output
    assert not desk.output.exists()
    assert await desk.listed("files") == []


async def test_the_list_has_the_keys_jobs_newest_first(desk):
    assert "no jobs" in (await desk.command("list")).stderr
    await desk.run("--tag", "older")
    await jobs.ended(
        desk.gateway,
        await jobs.submit(desk.gateway, jobs.lines(1), desk.headers, metadata={"tag": "\x1b[2Jnewer"}),
        desk.headers,
    )

    _, newer, older = (await desk.command("list")).stdout.splitlines()
    assert newer.endswith(r"\x1b[2Jnewer")
    assert older.split()[-7:] == ["completed", "3", "0", "3", "-", "work.jsonl", "older"]
    one = await desk.command("list", "--limit", 1, "--json")
    assert [job["id"] for job in json.loads(one.stdout)] == newer.split()[:1] and "--limit" in one.stderr


async def test_a_job_is_found_beyond_the_first_page(desk, monkeypatch):
    monkeypatch.setattr("gateway.cli.jobs.api.PAGE", 1)
    await desk.run()
    await jobs.ended(desk.gateway, await jobs.submit(desk.gateway, jobs.lines(1), desk.headers), desk.headers)

    assert "already has the job" in (await desk.run()).stderr


async def test_a_wrong_key_or_id_is_named(desk):
    keyless = await pacelane("jobs", "run", desk.input, "--url", desk.gateway.url)
    assert keyless.exit_code == 1 and "Give your key with --key" in keyless.stderr
    assert (await desk.command("fetch", "batch_none")).exit_code == 1
    assert (await desk.command("cancel", "../files")).exit_code == 2


async def test_an_address_that_never_answered_is_not_waited_for(tmp_path):
    desk = Desk(tmp_path)
    desk.write(jobs.lines(1))
    with dead_url() as url:
        result = await pacelane("jobs", "run", desk.input, "--url", url)

    assert result.exit_code == 1 and url in result.stderr
