"""Whatever befalls a gateway, its store or its lanes, each line of a job gets one result."""

import asyncio
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from gateway.simulator import Fault
from tests.harness import chat_config, jobs, until
from tests.jobs import echo

OPS = {"key": "the-operators-key", "admin": True}
TAX = {"key": "the-tax-departments-key"}
AS_TAX = {"authorization": f"Bearer {TAX['key']}"}


async def kill_and_start(gateway):
    gateway.process.kill()
    await gateway.exited()
    await gateway.start()


async def until_waiting(gateway, job, reason):
    await jobs.until_job(gateway, job, lambda now: reason in (now["waiting_for"] or ""))


async def test_kills_lose_nothing_and_take_back_no_result(engines, serve):
    moments, engine, lines = random.Random(1), await echo.start(engines), echo.lines(200)
    gateway, hold = await serve(chat_config(engine)), echo.Hold(engine, after=0)
    job = await jobs.submit(gateway, lines)
    await kill_and_start(gateway)  # while the job is validated, or just after

    shown = []
    for _ in range(3):
        hold.release()
        hold = echo.Hold(engine, after=moments.randrange(10, 50))
        await hold.reached()
        shown.append(await jobs.read(gateway, (await jobs.until_answered(gateway, job, 0))["output_file_id"]))
        hold.release()
        hold = echo.Hold(engine, after=10)
        await asyncio.sleep(moments.uniform(0, 0.03))
        await kill_and_start(gateway)
    hold.release()

    await echo.assert_completes(gateway, job, lines)
    output = await jobs.read(gateway, (await jobs.ended(gateway, job))["output_file_id"])
    assert shown[-1] and all(output[: len(results)] == results for results in shown)
    assert echo.asked(engine).total() < 1.5 * len(lines)


@pytest.fixture
async def on_small_disk(engines, serve):
    """A gateway whose state folder is a disk of 48 MiB, its engine, and that folder as the gateway sees it."""
    private = ["unshare", "--user", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode != 0:
        pytest.skip("this machine gives a process no mounts of its own")
    engine = await echo.start(engines)
    gateway = await serve(chat_config(engine))
    gateway.end_process()
    mount = 'mount -t tmpfs -o size=48m,mode=700 tmpfs "$0" && exec "$@"'
    await gateway.start(under=[*private, "sh", "-c", mount, gateway.state_dir])
    return gateway, engine, Path(f"/proc/{gateway.process.pid}/root{gateway.state_dir}")


async def test_a_full_disk_refuses_uploads_and_holds_a_job_until_there_is_room(on_small_disk):
    gateway, engine, folder = on_small_disk
    lines, hold = echo.lines(300), echo.Hold(engine, after=10)
    job = await jobs.submit(gateway, lines)
    await hold.reached()
    with pytest.raises(OSError, match="No space"):
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).total))

    hold.release()
    await until_waiting(gateway, job, "is full")
    assert (await jobs.upload(gateway, lines)).status == 507
    assert (await gateway.chat("chat")).whole

    (folder / "filler").unlink()
    await echo.assert_completes(gateway, job, lines)
    [kept] = (await gateway.get("/v1/files?purpose=batch")).json["data"]
    assert kept["id"] == job["input_file_id"]


async def test_uploads_leave_the_room_that_it_takes_to_delete_them(on_small_disk):
    gateway, _, folder = on_small_disk
    large = bytes(10 * 2**20)
    file = (await jobs.upload(gateway, large)).json
    assert (await jobs.upload(gateway, large * 5)).status == 507
    async with gateway.open("DELETE", f"/v1/files/{file['id']}") as reply:
        assert reply.status == 200
    await until(lambda: shutil.disk_usage(folder).used < len(large) / 2, describe=lambda: gateway.log[-2000:])
    assert (await jobs.upload(gateway, large)).status == 200


@pytest.mark.parametrize("crash", [False, True])
async def test_a_job_waits_out_a_restart_of_postgres(engines, serve, postgres, crash):
    engine, lines = await echo.start(engines), echo.lines(60)
    gateway, hold = await serve(chat_config(engine), "--database", postgres.url), echo.Hold(engine, after=20)
    job = await jobs.submit(gateway, lines)
    await hold.reached()

    await asyncio.to_thread(postgres.stop, crash=crash)
    hold.release()
    assert (await gateway.get(f"/v1/batches/{job['id']}")).status == 503
    assert (await jobs.upload(gateway, lines)).status == 503
    assert (await gateway.chat("chat")).whole

    await asyncio.to_thread(postgres.start)
    await echo.assert_completes(gateway, job, lines)


async def test_a_job_follows_its_route_to_another_lane_at_a_reload(engines, front):
    old, new, lines = await echo.start(engines), await echo.start(engines), echo.lines(60)
    gateway, hold = await front(old), echo.Hold(old, after=10)
    job = await jobs.submit(gateway, lines)
    await hold.reached()
    await gateway.reload({"lanes": {"new": new}, "routes": {"chat": {"lanes": ["new"]}}})
    hold.release()
    await echo.assert_completes(gateway, job, lines)
    assert echo.asked(old).total() <= 10 + echo.SLOTS


@pytest.mark.parametrize("revoked", [{}, {"tax": TAX | {"expires": "2020-01-01"}}], ids=["removed", "expired"])
async def test_a_job_waits_while_its_key_is_revoked(engines, configure, revoked):
    engine, lines = await echo.start(engines), echo.lines(100)
    config = chat_config(engine, keys={"ops": OPS, "tax": TAX})
    gateway, hold = await configure(config), echo.Hold(engine, after=10)
    job = await jobs.submit(gateway, lines, AS_TAX)
    await hold.reached()

    await gateway.reload(config | {"keys": {"ops": OPS} | revoked})
    hold.release()

    async def waiting():
        listed = (await gateway.get("/admin/jobs")).json["jobs"]
        return [each for each in listed if each["id"] == job["id"] and "key" in (each["waiting_for"] or "")]

    [standing] = await until(waiting)
    await gateway.until_idle()
    assert (standing["status"], standing["request_counts"]["failed"]) == ("in_progress", 0)
    assert echo.asked(engine).total() < 40  # those that ran or waited at the reload

    await gateway.reload(config)
    await echo.assert_completes(gateway, job, lines, AS_TAX)


@pytest.mark.virtual_clock
async def test_a_job_waits_for_a_lane_that_dies_again_and_again(engines, front):
    engine, lines = await echo.start(engines), echo.lines(100)
    gateway, hold = await front(engine, max_wait=5), echo.Hold(engine, after=10)
    job = await jobs.submit(gateway, lines)
    for _ in range(5):
        await hold.reached(timeout=300)
        await engine.kill()
        await asyncio.sleep(20)
        await until_waiting(gateway, job, "No lane")
        hold.release()
        hold = echo.Hold(engine, after=10)
        await engine.start()
    hold.release()
    await jobs.ended(gateway, job, timeout=300)
    await echo.assert_completes(gateway, job, lines)


@pytest.mark.virtual_clock
@pytest.mark.parametrize(("up", "down", "seconds"), [(1, 0, 0), (2, 0, 0), (1, 1, 0), (1, 0, 0.6)])
async def test_a_line_that_crashes_engines_is_given_up_and_its_neighbours_are_not(engines, front, up, down, seconds):
    """A crash in the first half second looks like a pooled connection that had been closed."""
    poison, innocent, crashes = jobs.line("poison", "Question 2 of death"), echo.lines(40), []

    async def crash(engine):
        await asyncio.sleep(seconds)
        await engine.kill()
        await asyncio.sleep(3)
        await engine.start()

    async def fragile():
        def answer(body):
            if echo.prompt_of(body) == echo.prompt_of(poison["body"]):
                crashes.append(asyncio.create_task(crash(engine)))
            return echo.prompt_of(body)

        engine = await echo.start(engines, slowdown=100, fault=Fault("hang", marker="of death"))
        engine.answer = answer
        return engine

    lanes = [await fragile() for _ in range(up + down)]
    gateway = await front(*lanes, max_wait=10)
    for engine in lanes[up:]:
        await engine.kill()
    job = await jobs.submit(gateway, [*innocent[:20], poison, *innocent[20:]])
    assert (await jobs.ended(gateway, job, timeout=300))["status"] == "completed"
    answers, failures = await jobs.results(gateway, job)
    echo.assert_echoed(answers, innocent)
    assert list(failures) == ["poison"]
    assert 2 <= len(crashes) <= 4 * up
    await asyncio.gather(*crashes)


@pytest.mark.virtual_clock
async def test_a_line_that_always_gets_a_server_error_fails_alone(engines, front):
    engine, innocent = await echo.start(engines, fault=Fault("error", marker="of death")), echo.lines(40)
    gateway = await front(engine)
    job = await jobs.submit(gateway, [jobs.line("poison", "Question 2 of death"), *innocent])
    await jobs.ended(gateway, job, timeout=300)
    answers, failures = await jobs.results(gateway, job)
    echo.assert_echoed(answers, innocent)
    assert list(failures) == ["poison"]


@pytest.mark.virtual_clock
async def test_lines_that_crash_an_engine_cost_another_key_none_of_its_own(engines, configure):
    crashes = []

    async def crash():
        await asyncio.sleep(0.6)
        await engine.kill()
        await asyncio.sleep(3)
        await engine.start()

    def answer(body):
        if "of death" in echo.prompt_of(body) and all(each.done() for each in crashes):
            crashes.append(asyncio.create_task(crash()))
        return echo.prompt_of(body)

    engine, innocent = await echo.start(engines, slowdown=1000, fault=Fault("hang", marker="of death")), echo.lines(40)
    engine.answer = answer
    gateway = await configure(chat_config(engine, keys={"ops": OPS, "tax": TAX}, max_wait=10))
    job = await jobs.submit(gateway, innocent, AS_TAX)
    poisoned = await jobs.ended(gateway, await jobs.submit(gateway, echo.lines(4, "of death")), timeout=1500)
    assert poisoned["request_counts"]["failed"] == 4
    await jobs.ended(gateway, job, AS_TAX, timeout=1500)
    await echo.assert_completes(gateway, job, innocent, AS_TAX)
    await asyncio.gather(*crashes)
