"""Gateway processes that share one Redis and one PostgreSQL."""

import asyncio
import signal

import pytest

from tests.harness import chat_config, jobs
from tests.jobs import echo


@pytest.fixture
def replica(serve, redis, postgres):
    """`await replica(engine)` gives one more."""
    return lambda engine: serve(chat_config(engine), "--redis", redis.url, "--database", postgres.url)


async def test_replicas_that_start_together_share_a_job_and_send_each_line_once(engines, replica):
    engine, lines = await echo.start(engines, slowdown=10), echo.lines(150)
    first, second = await asyncio.gather(replica(engine), replica(engine))
    await jobs.until_store(first)
    file = (await jobs.upload(first, lines)).json
    await jobs.until_store(second)
    job = (await jobs.create(second, file["id"])).json
    for gateway in (first, second):
        await echo.assert_completes(gateway, job, lines)
    assert [echo.asked(engine)[echo.prompt_of(line["body"])] for line in lines] == [1] * len(lines)
    assert engine.peak <= echo.SLOTS

    hold = echo.Hold(engine, after=5)
    job = await jobs.submit(first, lines)
    await hold.reached()
    assert (await second.post(f"/v1/batches/{job['id']}/cancel")).json["status"] == "cancelled"
    for gateway in (first, second):
        await gateway.until_idle()


async def test_a_job_survives_the_death_of_the_replica_that_took_it(engines, replica):
    engine, lines = await echo.start(engines), echo.lines(100)
    doomed, hold = await replica(engine), echo.Hold(engine, after=20)
    job = await jobs.submit(doomed, lines)
    await hold.reached()
    survivor = await replica(engine)
    doomed.process.kill()
    hold.release()
    await echo.assert_completes(survivor, job, lines)


async def test_a_replica_that_was_taken_for_dead_adds_no_second_answer(engines, replica, postgres):
    engine, lines = await echo.start(engines), echo.lines(100)
    frozen, hold = await replica(engine), echo.Hold(engine, after=20)
    job = await jobs.submit(frozen, lines)
    await hold.reached()
    other = await replica(engine)
    frozen.send_signal(signal.SIGSTOP)
    await asyncio.to_thread(postgres.sql, "UPDATE pacelane_holders SET until = 0")  # in place of waiting for it
    hold.release()
    await echo.assert_completes(other, job, lines)

    frozen.send_signal(signal.SIGCONT)
    await frozen.until_idle()
    frozen.process.terminate()  # it writes what results it has before it exits
    await frozen.exited()
    await echo.assert_completes(other, job, lines)
