"""A whole gateway on the virtual clock, and what its webhook hears."""

import asyncio
import json
import signal

import pytest

from gateway.simulator import Curve
from tests.alerts.receiver import HANG, SECRET, Receiver
from tests.harness import chat_config, jobs, until

pytestmark = pytest.mark.virtual_clock

MARKER = "zebra-marmalade"


async def test_a_host_that_goes_down_and_returns_is_one_alert_each_way(engines, front, receiver):
    servers = [await engines() for _ in range(7)]
    await front(*servers, alerts=receiver.settings)
    await asyncio.sleep(10)
    for server in servers:
        await server.kill()
    down = await receiver.until("lane_down", timeout=30)
    assert (down["count"], [lane["lane"] for lane in down["lanes"]]) == (7, list("abcdefg"))
    assert down["text"].startswith("Pacelane: lane `a` on `localhost` is down (`connection refused`); lane `b`")
    assert down["text"].endswith("; and 2 more.")

    for server in servers:
        await engines(port=server.port)
    assert (await receiver.until("lane_down", "lane_up", timeout=30))["count"] == 7


@pytest.mark.parametrize("seconds", [8, 40])
async def test_a_flapping_lane_makes_few_alerts_and_the_last_is_true(engines, front, receiver, seconds):
    engine = await engines()
    await front(engine, alerts=receiver.settings)
    for _ in range(8):
        await asyncio.sleep(seconds)
        await engine.kill()
        await asyncio.sleep(seconds)
        engine = await engines(port=engine.port)
    assert receiver.events in (["lane_down"], ["lane_down", "lane_up", "lane_down"])
    await receiver.until(*receiver.events, "lane_up", timeout=130)


async def test_a_drain_a_reload_and_a_stop_are_no_outage(engines, serve, receiver):
    drained, removed, stopped = [await engines() for _ in range(3)]
    gateway = await serve(chat_config(drained, stopped, removed, alerts=receiver.settings))
    await gateway.post("/admin/lanes/a/drain")
    await gateway.reload(chat_config(drained, stopped, alerts=receiver.settings))
    await drained.kill()
    await removed.kill()
    await asyncio.sleep(100)
    stopped.slowdown = 100
    async with gateway.running("chat", "[[tokens=5000]]"):
        await gateway.post("/admin/lanes/a/resume")
        gateway.send_signal(signal.SIGTERM)
        await asyncio.sleep(100)
    assert receiver.attempts == []


async def test_an_engine_may_start_a_little_after_the_gateway_but_not_never(engines, serve, receiver):
    late, dead = await engines(), await engines()
    await late.kill()
    await dead.kill()
    gateway = await serve(chat_config(late, dead, alerts=receiver.settings))
    await asyncio.sleep(40)
    late = await engines(port=late.port)
    assert [lane["lane"] for lane in (await receiver.until("lane_down"))["lanes"]] == ["b"]
    await gateway.reload(chat_config(late, alerts=receiver.settings))
    await receiver.until("lane_down", "lane_removed")


async def test_a_restart_repeats_nothing_and_tells_of_the_return(engines, rig, receiver):
    """Until the server answers, the second process does not know the names of its lanes."""
    settings = {"dialect": "ollama", "models": ["one", "two"]}
    engine = await engines(**settings)
    first = await rig.serve(chat_config(engine, alerts=receiver.settings))
    await engine.kill()
    await receiver.until("lane_down")
    await first.stop()
    second = rig.gateways[0] = type(first)(first.config_path.parent)
    await second.start()
    await asyncio.sleep(100)
    await engines(port=engine.port, **settings)
    assert (await receiver.until("lane_down", "lane_up"))["count"] == 2


async def test_jobs_are_told_together_and_without_their_text(engines, front, receiver):
    gateway = await front(await engines(answer=MARKER), alerts=receiver.settings)
    job = await jobs.submit(gateway, jobs.lines(2, MARKER), metadata={"note": MARKER})
    first = await receiver.until("job_ended")
    assert first["text"] == f"Pacelane: job `{job['id']}` ended as completed, with 2 of 2 lines answered."
    for _ in range(6):
        await jobs.submit(gateway, jobs.lines(1))
    bad = await jobs.submit(gateway, f"{MARKER}\n".encode())
    rest = await receiver.until("job_ended", "job_ended", timeout=310)
    assert (rest["count"], rest["jobs"][0]["job"], rest["jobs"][0]["status"]) == (7, bad["id"], "failed")
    assert MARKER not in json.dumps(receiver.alerts)


async def test_a_spent_quota_is_told_once_and_its_keys_name_stays_text(engines, serve, receiver):
    name = "<!channel> `@all` & co"
    keys = {name: {"key": "tax-" * 8, "quota": {"tokens": 5, "per": "month"}}}
    config = chat_config(await engines(), keys=keys, alerts=receiver.settings)
    gateway = await serve(config, headers={"authorization": f"Bearer {'tax-' * 8}"})
    assert [(await gateway.chat("chat")).status for _ in range(3)] == [200, 429, 429]
    assert (await gateway.post("/admin/alerts/test")).status == 403
    await asyncio.sleep(130)
    alert = await receiver.until("quota_spent")
    assert alert["quotas"][0]["key"] == name
    assert "key `&lt;!channel&gt; '@all' &amp; co` has spent its 5 tokens per month" in alert["text"]


async def test_missed_promises_are_told_when_they_add_up_and_when_they_end(engines, front, receiver):
    gateway = await front(await engines(curve=Curve({1: 20})), floor=40, alerts=receiver.settings)
    for _ in range(3):
        await asyncio.sleep(10)
        assert receiver.alerts == []
        await gateway.chat("chat", "[[tokens=30]]", stream=True)
    missed = await receiver.until("promises_missed")
    assert missed["text"] == "Pacelane: on route `chat`, 3 of 3 requests missed their floor in the last 5 minutes."
    await receiver.until("promises_missed", "promises_kept", timeout=340)


async def test_a_dead_receiver_is_retried_delays_nobody_and_learns_what_it_missed(engines, front, receiver):
    dying = await engines()
    gateway = await front(await engines(), dying, alerts=receiver.settings)
    receiver.status = HANG
    await dying.kill()
    await until(lambda: receiver.attempts, timeout=100, every=0.2)
    async with asyncio.timeout(2):
        assert (await gateway.chat("chat", max_tokens=3)).whole
    receiver.status = 503
    await until(lambda: "lane_down was not delivered: the receiver answered 503" in gateway.log, timeout=100, every=1)
    assert [alert["id"] for alert in receiver.attempts] == [receiver.attempts[0]["id"]] * 5
    status = await gateway.status()
    assert (status["alerts"]["lost"], status["alerts"]["error"]) == (1, "the receiver answered 503")
    assert SECRET not in gateway.log + json.dumps(status)

    receiver.status = 204
    lost = await receiver.until("alerts_lost", timeout=310)
    assert lost["text"] == "Pacelane: 1 alert could not be delivered. Down now: `b`."


async def test_a_reload_turns_alerts_on_moves_them_and_chooses_among_them(engines, front, receiver):
    engine = await engines()
    gateway = await front(engine)
    assert (await gateway.post("/admin/alerts/test")).code == "alerts_disabled"
    async with Receiver() as gone:
        await gateway.reload(chat_config(engine, alerts=gone.settings))
        gone.status = 404
        assert (await gateway.post("/admin/alerts/test")).error["message"].endswith("the receiver answered 404.")
    refused = await gateway.post("/admin/alerts/test")
    assert refused.error["message"] == "The alert was not delivered: connection refused."

    await gateway.reload(chat_config(engine, alerts=receiver.settings | {"about": ["jobs"]}))
    assert (await gateway.post("/admin/alerts/test")).status == 200
    await engine.kill()
    await asyncio.sleep(80)
    assert receiver.events == ["test"]
