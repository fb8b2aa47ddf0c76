"""The Files and Batch APIs, as OpenAI's SDK sees them."""

import asyncio
import json

import openai
import pytest

from gateway.jobs.nouns import MAX_FILE_BYTES
from gateway.simulator import Curve
from tests.harness import chat_config, until
from tests.harness.jobs import (
    CHAT_PATH,
    FORM,
    create,
    ended,
    form,
    jsonl,
    line,
    lines,
    read,
    results,
    submit,
    until_answered,
    upload,
)

pytestmark = pytest.mark.virtual_clock

KEYS = {name: {"key": f"{name}-secret"} for name in ("tax", "other")} | {"ops": {"key": "ops-secret", "admin": True}}
TAX, OTHER, OPS = ({"authorization": f"Bearer {name}-secret"} for name in KEYS)


def sdk(gateway):
    return openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key="unused", _strict_response_validation=True)


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        (CHAT_PATH, {"messages": [{"role": "user", "content": "Hello"}]}, "choices"),
        ("/v1/completions", {"prompt": "Hello"}, "choices"),
        ("/v1/responses", {"input": "Hello"}, "output"),
        ("/v1/embeddings", {"input": ["Hello", "there"]}, "data"),
    ],
)
async def test_the_sdk_runs_a_job_on_each_endpoint_with_strict_validation(engines, front, endpoint, body, field):
    gateway = await front(await engines())
    rows = [{"custom_id": name, "method": "POST", "url": endpoint, "body": body | {"model": "chat"}} for name in "abc"]
    async with sdk(gateway) as client:
        file = await client.files.create(file=("Prüfung.jsonl", jsonl(rows)), purpose="batch")
        assert (file.filename, file.bytes) == ("Prüfung.jsonl", len(jsonl(rows)))
        assert await client.files.retrieve(file.id) == file
        assert (await client.files.content(file.id)).content == jsonl(rows)
        order = {"input_file_id": file.id, "endpoint": endpoint, "completion_window": "24h"}
        job = await client.batches.create(**order, metadata={"matter": "a\0b"})
        await ended(gateway, job.to_dict())
        job = await client.batches.retrieve(job.id)
        assert (job.status, job.request_counts.completed, job.error_file_id) == ("completed", 3, None)
        assert job.metadata == {"matter": "a\0b"} and job.usage.input_tokens > 0
        answers = [json.loads(each) for each in (await client.files.content(job.output_file_id)).text.splitlines()]
        assert {each["custom_id"] for each in answers if each["response"]["body"][field]} == set("abc")
        assert [each.id async for each in client.batches.list()] == [job.id]
        with pytest.raises(openai.ConflictError):
            await client.batches.cancel(job.id)
        assert (await client.files.delete(job.output_file_id)).deleted
        with pytest.raises(openai.NotFoundError):
            await client.files.content(job.output_file_id)


async def test_lists_page_both_ways_and_go_on_after_a_file_that_has_been_deleted(engines, front):
    gateway = await front(await engines())
    jobs = [await ended(gateway, await submit(gateway, lines(1))) for _ in range(5)]
    async with sdk(gateway) as client:
        assert [job.id async for job in client.batches.list(limit=2)] == [job["id"] for job in reversed(jobs)]
        inputs = [file.id async for file in client.files.list(limit=2, order="asc", purpose="batch")]
        assert inputs == [job["input_file_id"] for job in jobs]
        deleted = [await client.files.delete(file.id) async for file in client.files.list(limit=3)]
        assert len(deleted) == 10 and not (await client.files.list()).data


async def test_results_can_be_followed_while_the_job_runs_and_outlast_its_cancelling(engines, front):
    engine = await engines(slots=1, curve=Curve({1: 3}), answer="one\u2028two\x85three")
    gateway = await front(engine)
    job = await until_answered(gateway, await submit(gateway, lines(500)), 3)
    path = f"/v1/files/{job['output_file_id']}/content"
    first = await gateway.get(path)
    seen = int(first.headers["x-last-line"])
    assert first.headers["x-incomplete"] == "true" and len(first.body.decode().splitlines()) == seen >= 3
    async with gateway.open("DELETE", f"/v1/files/{job['input_file_id']}") as refused:
        assert (await refused.read()).code == "file_in_use"
    await until_answered(gateway, job, seen + 2)
    for _ in range(2):
        assert (await gateway.post(f"/v1/batches/{job['id']}/cancel")).json["status"] == "cancelled"
    await gateway.until_idle()
    rest = await gateway.get(f"{path}?offset={seen}")
    assert rest.headers["x-incomplete"] == "false" and first.body + rest.body == (await gateway.get(path)).body
    answers, failures = await results(gateway, job)
    assert seen + 2 <= len(answers) < 20 and not failures


async def test_a_line_that_cannot_be_served_fails_alone_as_it_would_by_itself(engines, front):
    gateway = await front(await engines(context=500))
    bad = [line("long", "clause " * 3000), line("wrong", messages="Hello")]
    answers, failures = await results(gateway, await submit(gateway, [*lines(3), *bad]))
    assert len(answers) == 3
    for each in bad:
        response, alone = failures[each["custom_id"]]["response"], await gateway.post(CHAT_PATH, each["body"])
        assert (response["status_code"], response["body"]["error"]["code"]) == (400, alone.code)


async def test_a_model_that_the_key_cannot_use_fails_the_job_at_its_first_line(engines, serve):
    gateway = await serve(chat_config(await engines(), keys=KEYS | {"none": {"key": "none-secret", "routes": []}}))
    job = await ended(gateway, await submit(gateway, [line("a"), line("b", model="chta")], TAX), TAX)
    (error,) = job["errors"]["data"]
    assert (job["status"], error["code"], error["line"]) == ("failed", "model_not_found", 2)
    assert "chat" in error["message"]
    none = {"authorization": "Bearer none-secret"}
    assert (await ended(gateway, await submit(gateway, lines(1), none), none))["status"] == "failed"


async def test_a_job_and_its_files_belong_to_their_key_and_an_admin_sees_no_more_than_progress(engines, serve):
    gateway = await serve(chat_config(await engines(curve=Curve({1: 1})), keys=KEYS))
    job = await submit(gateway, lines(500), TAX, metadata={"client": "SECRET"})
    job = await until_answered(gateway, job, 1, TAX)
    files = [
        f"/v1/files/{job[name]}{tail}" for name in ("input_file_id", "output_file_id") for tail in ("", "/content")
    ]
    calls = [("GET", path) for path in [*files, f"/v1/batches/{job['id']}"]]
    for method, path in [*calls, ("DELETE", files[0]), ("POST", f"/v1/batches/{job['id']}/cancel")]:
        for headers, status in ((OTHER, 404), (OPS, 404), (None, 401)):
            async with gateway.open(method, path, None, headers) as reply:
                assert reply.status == status, (method, path)
    assert (await create(gateway, job["input_file_id"], OTHER)).status == 404
    assert (await gateway.get("/admin/jobs", TAX)).status == 403
    listed = await gateway.get("/admin/jobs", OPS)
    assert [(each["id"], each["key"]) for each in listed.json["jobs"]] == [(job["id"], "tax")]
    assert b"SECRET" not in listed.body
    assert (await gateway.post(f"/admin/jobs/{job['id']}/cancel", None, OPS)).json["status"] == "cancelled"


@pytest.mark.parametrize(
    "fields",
    [
        {"endpoint": "/v1/images/generations"},
        {"completion_window": "soon"},
        {"completion_window": "24"},
        {"completion_window": "0h"},
        {"metadata": {str(number): "" for number in range(17)}},
        {"output_expires_after": {"anchor": "created_at", "seconds": -1}},
    ],
)
async def test_a_bad_order_is_refused_by_its_field(engines, front, fields):
    gateway = await front(await engines())
    reply = await create(gateway, (await upload(gateway, lines(1))).json["id"], **fields)
    assert reply.status == 400 and reply.error["param"].startswith(next(iter(fields)))


async def test_an_upload_that_is_refused_leaves_no_file(engines, serve):
    gateway = await serve(chat_config(await engines()) | {"jobs": {"max_stored_bytes": 3 * 2**20}})
    for body, headers, code in (
        (form(b"x", "fine-tune"), FORM, "invalid_request"),
        (form(b"x" * 2**21)[:-20], FORM, "invalid_request"),
        (jsonl(lines(1)), {}, "invalid_request"),
        (form(b"x" * 2**22), FORM, "storage_limit"),
    ):
        assert (await gateway.post("/v1/files", body, headers)).code == code
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(b"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n" % (2 * MAX_FILE_BYTES))
    assert b" 413 " in await reader.readline()
    writer.close()
    assert (await gateway.get("/v1/files")).json["data"] == []
    assert (await upload(gateway, b"x" * 3 * 10**6)).status == 200


async def test_an_expired_job_keeps_its_answers_and_everything_goes_when_its_time_is_up(engines, serve):
    engine = await engines(slots=1, curve=Curve({1: 1}))
    gateway = await serve(chat_config(engine) | {"jobs": {"expire_after": 10, "keep": 40}})
    job = await submit(gateway, lines(300), completion_window="30s")
    answers, failures = await results(gateway, job)
    job = await ended(gateway, job)
    assert job["status"] == "expired" and 30 <= job["expired_at"] - job["created_at"] <= 45
    assert answers and len(answers) + len(failures) == 300
    assert {each["error"]["code"] for each in failures.values()} == {"batch_expired"}
    await asyncio.sleep(25)
    assert len(await read(gateway, job["output_file_id"])) == len(answers)

    async def is_empty():
        return not any([(await gateway.get(path)).json["data"] for path in ("/v1/files", "/v1/batches")])

    await until(is_empty, every=1)


async def test_with_jobs_turned_off_nothing_is_stored(engines, serve):
    gateway = await serve(chat_config(await engines()) | {"jobs": {"enabled": False}})
    reply = await upload(gateway, lines(1))
    assert (reply.status, reply.code) == (501, "jobs_disabled") and "jobs.enabled" in reply.error["message"]
    assert (await gateway.get("/admin/jobs")).json == {"jobs": []}
    assert not list(gateway.state_dir.glob("jobs*"))
