"""A marker put in a job's text shows in no log, metric, record or Redis value, and on no disk once it is deleted."""

import json
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest

from gateway.simulator import Fault
from tests.harness import chat_config, jobs, until
from tests.harness.collector import Collector
from tests.jobs import echo

MARKER = "zq7confidential"
SPELLINGS = [MARKER.encode(), MARKER.encode().hex().encode()]  # PostgreSQL logs bytes in hex


def files_under(folder):
    found = {}
    for path in filter(Path.is_file, folder.rglob("*")):
        with suppress(FileNotFoundError):  # their owner is running
            found[str(path)] = path.read_bytes()
    return found


def leaks(places):
    found = ((place, data, data.find(spelling)) for place, data in places.items() for spelling in SPELLINGS)
    return {place: data[max(at - 200, 0) : at + 50] for place, data, at in found if at >= 0}


def keys_of_files(gateway, postgres):
    if postgres:
        return [bytes.fromhex(key) for [key] in postgres.sql("SELECT encode(key, 'hex') FROM pacelane_file_keys")]
    with closing(sqlite3.connect(gateway.state_dir / "jobs.sqlite3")) as store:
        return [key for [key] in store.execute("SELECT key FROM pacelane_file_keys")]


def files_with(keys, gateway, postgres):
    """Of the store's own. What stays in PostgreSQL's write-ahead log is up to that server's settings."""
    folder = gateway.state_dir
    if postgres:
        postgres.sql("CHECKPOINT")
        [[number]] = postgres.sql("SELECT oid FROM pg_database WHERE datname = current_database()")
        folder = postgres.data_dir / "base" / number
    return [name for name, data in files_under(folder).items() if any(key in data for key in keys)]


async def use_and_misuse(gateway):
    """Jobs whose prompts, answers, ids and errors all hold the marker."""
    good = [jobs.line(f"{MARKER}-{number}", f"{MARKER} {number}", max_tokens=50) for number in range(10)]
    job = await jobs.submit(gateway, [*good, jobs.line(MARKER, f"{MARKER} refuse")])
    answers, failures = await jobs.results(gateway, job)
    echo.assert_echoed(answers, good)
    assert MARKER in json.dumps(failures[MARKER]["response"]["body"])

    for invalid in (
        f'{{"custom_id": {MARKER}'.encode(),
        f"id,prompt\n1,{MARKER}\n".encode(),
        [good[0], good[0]],
        [jobs.line("a", model=f"{MARKER} pasted in the wrong place")],
        [good[0] | {"url": MARKER}],
        [good[0] | {"body": MARKER}],
    ):
        assert (await jobs.ended(gateway, await jobs.submit(gateway, invalid)))["status"] == "failed"


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
async def test_text_is_only_in_a_jobs_files_and_goes_with_them(request, engines, serve, redis, tmp_path, store):
    postgres = request.getfixturevalue("postgres") if store == "postgres" else None
    flags = ["--redis", redis.url, "--database", postgres.url] if postgres else []
    engine = await echo.start(engines, fault=Fault("status", status=400, message=MARKER, marker="refuse"))
    async with Collector() as collector:
        gateway = await serve(chat_config(engine), "--log-level", "debug", *flags, env=collector.env)
        await use_and_misuse(gateway)

        pages = ("/metrics", "/admin/status", "/admin/jobs", "/admin/requests", "/admin/usage")
        places = {page: bytes((await gateway.get(page)).body) for page in pages}
        assert len(json.loads(places["/admin/requests"])["requests"]) >= 11
        keys = keys_of_files(gateway, postgres)
        assert files_with(keys, gateway, postgres)
        for file in (await gateway.get("/v1/files")).json["data"]:
            async with gateway.open("DELETE", f"/v1/files/{file['id']}") as reply:
                assert reply.status == 200
        await until(lambda: not files_with(keys, gateway, postgres), every=0.2)
        places |= files_under(gateway.state_dir)
        await until(lambda: collector.received)
        gateway.process.terminate()
        await gateway.exited()

    places |= {"log": gateway.log.encode(), "spans": b"".join(data for _, data in collector.received)}
    places |= {f"{name} after the exit": data for name, data in files_under(gateway.state_dir).items()}
    if postgres:
        places |= files_under(postgres.directory) | {"redis": json.dumps(await redis.contents()).encode()}
    assert leaks(places) == {}
