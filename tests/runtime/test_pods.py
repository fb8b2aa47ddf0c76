"""`discover: dns`: each address of a name is a server of its own."""

import asyncio
import ssl

import pytest
import trustme

from gateway.config.models import Config
from gateway.plan.fleets import PaperFleet
from gateway.runtime.profiles import Store
from gateway.simulator import Curve, Fault, words
from tests.harness import until
from tests.harness.dns import NAME

pytestmark = pytest.mark.virtual_clock

A, B, C, D = (f"127.0.0.{number}" for number in range(2, 6))


@pytest.fixture
def pods(engines):
    """`await pods(A, B)` starts an engine at each address, all on one port."""
    started = []

    async def start(*addresses, **settings):
        for address in addresses:
            port = started[0].port if started else 0
            started.append(await engines(**{"dialect": "vllm"} | settings, address=address, port=port))
        return started[-len(addresses) :]

    return start


def config_for(engine, floor=0, **lane):
    url = engine.url.replace(engine.address, NAME)
    return {
        "lanes": {"v": {"url": url, "discover": "dns"} | lane},
        "routes": {"chat": {"lanes": ["v"], "floor": floor}},
    }


async def until_lanes(gateway, states):
    async def reached():
        return {name: lane["state"] for name, lane in (await gateway.lanes()).items()} == states

    await until(reached, every=0.5, describe=lambda: f"the lanes are {states}")


async def test_each_pod_has_its_own_slots_and_is_called_by_the_name(pods, dns, serve):
    engines = await pods(A, B, curve=Curve({1: 100}))
    dns.point(A, B, "::1")
    gateway = await serve(config_for(engines[0], slots=2))
    replies = await asyncio.gather(*(gateway.chat("chat", max_tokens=50) for _ in range(8)))
    assert {reply.headers["x-pacelane-lane"] for reply in replies} == {f"v@{A}", f"v@{B}"}
    assert [engine.peak for engine in engines] == [2, 2]
    assert {request.headers["host"] for each in engines for request in each.requests} == {f"{NAME}:{engines[0].port}"}
    status = await gateway.status()
    assert ([lane["neighbours"] for lane in status["lanes"]], status["findings"]) == ([[], []], [])


@pytest.mark.parametrize(("certified", "state"), [(NAME, "up"), (A, "down")])
async def test_a_certificate_must_be_for_the_name(pods, dns, serve, tmp_path, certified, state):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(certified).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    [engine] = await pods(A, tls=context)
    dns.point(A)
    await until_lanes(await serve(config_for(engine, ca_file=str(tmp_path / "ca.pem"))), {f"v@{A}": state})


async def test_a_pod_that_goes_finishes_its_stream_and_a_failed_look_up_changes_nothing(pods, dns, serve):
    old, new = await pods(A, B, curve=Curve({1: 10}))
    dns.point(A)
    gateway = await serve(config_for(old))
    async with gateway.running("chat", max_tokens=200) as reply:
        dns.point(B)
        await gateway.until_status(lambda now: len(now["routes"][0]["lanes"]) == 1 and len(now["lanes"]) == 2)
        assert (await gateway.chat("chat")).headers["x-pacelane-lane"] == f"v@{B}"
        assert (await reply.read()).text == words(200)
    assert (len(old.requests), len(new.requests)) == (1, 1)
    dns.point()
    await asyncio.sleep(20)
    assert {name: lane["state"] for name, lane in (await gateway.lanes()).items()} == {f"v@{B}": "up"}


async def test_an_answer_is_continued_on_another_pod(pods, dns, serve):
    engines = await pods(A, B, fault=Fault("cut", after=3, times=1))
    dns.point(A, B)
    gateway = await serve(config_for(engines[0]))
    reply = await gateway.chat("chat", max_tokens=9, stream=True)
    assert (reply.whole, reply.text, [len(engine.requests) for engine in engines]) == (True, words(9), [1, 1])


async def test_a_name_with_no_address_yet_is_down_until_it_has_one(pods, dns, serve):
    [engine] = await pods(A)
    gateway = await serve(config_for(engine))
    reply = await gateway.chat("chat")
    assert (reply.status, "does not resolve" in reply.error["message"]) == (503, True)
    dns.point(A)
    await until_lanes(gateway, {f"v@{A}": "up"})


@pytest.mark.parametrize(("drained", "later_pod"), [("v", "drained"), (f"v@{A}", "up")])
async def test_a_drain_covers_later_pods_only_if_it_names_them_all(pods, dns, serve, drained, later_pod):
    engines = await pods(A, B)
    dns.point(A)
    gateway = await serve(config_for(engines[0]))
    await gateway.post(f"/admin/lanes/{drained}/drain", {})
    dns.point(A, B)
    await until_lanes(gateway, {f"v@{A}": "drained", f"v@{B}": later_pod})
    await gateway.post(f"/admin/lanes/v@{A}/resume", {})
    await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": later_pod})


async def test_a_new_pod_starts_from_its_siblings_profile_but_a_slower_one_breaks_no_floor(pods, dns, serve):
    [quick], [slow] = await pods(A, curve=Curve({1: 80})), await pods(B, curve=Curve({1: 20}))
    dns.point(A)
    gateway = await serve(config_for(quick, floor=40, slots=1))
    await gateway.chat("chat", max_tokens=200)
    await until(lambda: list(gateway.state_dir.glob("profiles/*.json")))
    dns.point(A, B)
    await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": "up"})
    assert (await gateway.lanes())[f"v@{B}"]["speed"]["decode"] == pytest.approx(80, rel=0.05)
    replies = await asyncio.gather(*(gateway.chat("chat", max_tokens=200, stream=True) for _ in range(4)))
    assert [(await gateway.record(reply))["floor_kept"] for reply in replies] == [True] * 4
    assert slow.requests
    await asyncio.sleep(10)
    assert len(list(gateway.state_dir.glob("profiles/*.json"))) == 1


@pytest.mark.parametrize(
    ("addresses", "full_name", "codes"),
    [
        ([A, B], NAME, ["several_addresses"]),
        ([A, "::1"], NAME, []),
        ([A], "vllm.models.svc.cluster.local", ["cluster_service"]),
        ([A], "vllm-0.vllm.models.svc.cluster.local", []),
    ],
)
async def test_a_name_that_may_hide_several_engines_is_a_finding(pods, dns, serve, addresses, full_name, codes):
    [engine] = await pods(A)
    dns.point(*addresses, full_name=full_name)
    gateway = await serve(config_for(engine, discover=None))
    assert [each["code"] for each in (await gateway.status())["findings"]] == codes


@pytest.mark.parametrize("drained", ["v", f"v@{A}"])
async def test_resuming_them_all_leaves_no_drain_for_a_later_pod_at_an_old_address(pods, dns, serve, drained):
    engines = await pods(A, B)
    dns.point(A)
    gateway = await serve(config_for(engines[0]))
    await gateway.post(f"/admin/lanes/{drained}/drain", {})
    dns.point(B)
    await until_lanes(gateway, {f"v@{B}": "drained" if drained == "v" else "up"})
    await gateway.post("/admin/lanes/v/resume", {})
    dns.point(A, B)
    await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": "up"})


async def test_a_drain_counts_the_streams_of_a_pod_that_has_gone(pods, dns, serve):
    old, _ = await pods(A, B, curve=Curve({1: 10}))
    dns.point(A)
    gateway = await serve(config_for(old))
    async with gateway.running("chat", max_tokens=500):
        dns.point(B)
        await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": "up"})
        assert (await gateway.post("/admin/lanes/v/drain", {})).json["streams"] == 1


async def test_each_pod_is_a_host_in_the_status(pods, dns, serve):
    engines = await pods(A, B)
    dns.point(A, B)
    status = await (await serve(config_for(engines[0], gpus=[0]))).status()
    hosts = {host["name"]: [gpu["index"] for gpu in host["gpus"]] for host in status["hosts"]}
    assert (hosts, [lane["host"] for lane in status["lanes"]]) == ({A: [0], B: [0]}, [A, B])


async def test_a_paused_answer_whose_pod_goes_is_resumed_on_another(pods, dns, serve):
    old, _ = await pods(A, B, curve=Curve({1: 10}))
    dns.point(A)
    gateway = await serve(config_for(old, slots=1))
    async with gateway.running("chat", max_tokens=100, headers={"x-pacelane-priority": "low"}) as paused:
        async with gateway.running("chat", max_tokens=100, headers={"x-pacelane-priority": "high"}) as urgent:
            assert (await gateway.status())["paused"] == 1
            dns.point(B)
            await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": "up"})
            await old.kill()
            assert (await urgent.read()).text == words(100)
        assert (await paused.read()).text == words(100)


@pytest.mark.parametrize(("lane", "hosts"), [({}, 2), ({"host": "box"}, 1)])
async def test_a_plan_has_the_pods_as_they_were_even_under_a_new_url(pods, dns, serve, lane, hosts):
    engines = await pods(A, B)
    dns.point(A, B)
    gateway = await serve(config_for(engines[0], **lane))
    await gateway.chat("chat", max_tokens=200)
    await until(lambda: list(gateway.state_dir.glob("profiles/*.json")))
    moved = Config.model_validate(config_for(engines[0], url="http://elsewhere.test:8000", **lane))
    fleet = PaperFleet.of(moved, Store(gateway.state_dir).by_lane_id())
    assert [len(server.models) for server in fleet.servers.values()] == [1, 1]
    assert len({each.machine for each in fleet.config.lanes.values()}) == hosts


async def test_a_paused_answer_does_not_keep_trying_a_pod_that_has_gone_and_died(pods, dns, serve):
    [old] = await pods(A, curve=Curve({1: 10}))
    dns.point(A)
    gateway = await serve(config_for(old, slots=1))
    async with gateway.running("chat", max_tokens=100, headers={"x-pacelane-priority": "low"}) as paused:
        async with gateway.running("chat", max_tokens=100, headers={"x-pacelane-priority": "high"}):
            dns.point(B)
            await until_lanes(gateway, {f"v@{A}": "up", f"v@{B}": "down"})
            await old.kill()
        assert not (await paused.read()).whole
    assert len((await gateway.record(paused))["attempts"]) <= 2
