"""Polling agents, against one whose answers the test sets."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateway.config.models import Config
from gateway.core.fleet.device import hosts_of
from gateway.hardware.placement import Placement, place
from gateway.runtime import hosts as polling
from gateway.runtime.hosts import Hosts
from tests.harness import until


def gpu(index, **fields):
    return {"index": index, "uuid": f"GPU-{index}", "name": "Tesla T4", "memory_total": 15 * 2**30} | fields


class Bench:
    def __init__(self):
        self.answer, self.status, self.tokens = {"gpus": [gpu(0), gpu(1)]}, 200, []
        self.changes, self.energy, self.setbacks = 0, [], []
        self.hosts = Hosts(self._changed, lambda host, joules: self.energy.append((host, joules)), self.setbacks.append)
        self.url = None

    def _changed(self):
        self.changes += 1

    async def handle(self, request):
        self.tokens.append(request.headers.get("authorization"))
        if self.status is None:
            await asyncio.sleep(60)
        return web.json_response(self.answer, status=self.status)

    def configure(self, **host):
        lanes = {"a": {"url": "http://rig", "gpus": [0]}, "b": {"url": "http://plain", "gpus": [3]}}
        self.hosts.configure(Config.model_validate({"hosts": {"rig": {"agent": self.url} | host}, "lanes": lanes}))

    async def report(self, *gpus, **fields):
        """Returns once the gateway has taken this in."""
        self.answer, polls = {"gpus": gpus} | fields, len(self.energy)
        await until(lambda: len(self.energy) > polls + 1, every=0.005)

    def fault(self, *gpus):
        return self.fault_under(Placement("rig", frozenset(gpus)))

    def fault_under(self, placement):
        return hosts_of([placement], self.hosts.gpu_faults())[placement.host].fault_under(placement)

    @property
    def state(self):
        return self.hosts.status()[0]["agent"]["state"]


@pytest.fixture
async def bench(monkeypatch):
    monkeypatch.setattr(polling, "INTERVAL", 0.005)
    monkeypatch.setattr(polling, "TIMEOUT", 30)
    bench, app = Bench(), web.Application()
    app.router.add_get("/gpus", bench.handle)
    async with TestServer(app) as site:
        bench.url = str(site.make_url(""))
        bench.configure()
        yield bench
        await bench.hosts.close()


async def test_a_fault_concerns_only_the_lanes_on_that_card(bench):
    await bench.report(gpu(0), gpu(1))
    changes = bench.changes

    await bench.report(gpu(0, power=70, throttled=["heat"]), gpu(1))
    assert bench.changes == changes

    await bench.report(gpu(0), gpu(1, fault="is lost"))
    assert bench.changes == changes + 1
    assert [bench.fault(1), bench.fault(0, 1), bench.fault(0), bench.fault()] == ["GPU 1 is lost"] * 2 + [""] * 2
    assert bench.fault_under(Placement("plain", frozenset({1}))) == bench.fault_under(Placement("rig")) == ""

    await bench.report(gpu(0, fault="is lost"), gpu(1, fault="is lost"))
    assert bench.fault_under(Placement("rig")) == "GPU 0 is lost; GPU 1 is lost"

    await bench.report(gpu(0), gpu(1))
    assert (bench.fault(0, 1), bench.changes) == ("", changes + 3)


@pytest.mark.parametrize(
    ("status", "answer", "logged"),
    [
        (401, {}, "token"),
        (503, {}, "cannot read its GPUs"),
        (200, {"gpus": [{"index": "first"}]}, "not an agent's"),
        (200, [], "JSON object"),
        (None, {}, "did not answer"),
    ],
)
async def test_a_silent_agent_stops_no_traffic(bench, status, answer, logged, caplog, monkeypatch):
    await bench.report(gpu(0, fault="is lost"))
    changes = bench.changes
    if status is None:
        monkeypatch.setattr(polling, "TIMEOUT", 0.05)

    bench.status, bench.answer = status, answer
    await until(lambda: bench.state == "silent")

    assert (bench.fault(0), bench.hosts.cards(), bench.changes) == ("", {}, changes + 1)
    assert caplog.text.count("is silent") == 1 and logged in caplog.text
    bench.status = 200
    monkeypatch.setattr(polling, "TIMEOUT", 30)
    await bench.report(gpu(0, fault="is lost"))
    assert bench.state == "up" and bench.fault(0)


async def test_an_error_while_taking_in_a_report_does_not_end_the_polling(bench, caplog):
    bench.changes = None  # the callback cannot add to this
    bench.answer = {"gpus": [gpu(0, fault="is lost")]}
    await until(lambda: "TypeError" in caplog.text)

    bench.changes = 0
    await bench.report(gpu(0))

    assert bench.fault(0) == ""


async def test_cards_are_known_by_uuid_when_their_indices_change(bench):
    bench.configure(gpus={"0": "GPU-a", "1": "GPU-b", "2": "GPU-c"})

    await bench.report(gpu(0, uuid="GPU-c", fault="is lost"), gpu(1, uuid="GPU-b"), gpu(2, uuid="GPU-a"))
    assert [bench.fault(index) for index in range(3)] == ["", "", "GPU 2 is lost"]

    await bench.report(gpu(0, uuid="GPU-b"), gpu(1, uuid="GPU-c"))
    assert [bench.fault(index) for index in range(3)] == ["GPU 0 is missing", "", ""]

    await bench.report(gpu(0, uuid="GPU-new"), gpu(1, uuid="GPU-b"), gpu(2, uuid="GPU-c"))
    assert (bench.fault(0, 1, 2), bench.hosts.cards()["rig"][0].uuid) == ("", "GPU-new")

    await bench.report(gpu(0, uuid="GPU-elsewhere"))
    assert bench.fault(0, 1, 2) == ""


async def test_energy_is_what_was_used_between_polls_of_one_run_of_the_agent(bench):
    await bench.report(gpu(0, energy=1000), gpu(1), started_at=1)
    await bench.report(gpu(0, energy=1250), gpu(1), started_at=1)
    await bench.report(gpu(0, energy=9000), gpu(1), started_at=2)
    await bench.report(gpu(0, energy=9030), gpu(1), started_at=2)

    assert [each for each in bench.energy if any(each[1].values())] == [("rig", {0: 250}), ("rig", {0: 30})]


async def test_a_reload_keeps_an_agent_that_has_not_changed(bench):
    await bench.report(gpu(0, fault="is lost"))

    bench.configure(nvlink=[[0, 1]])
    assert bench.fault(0)

    bench.configure(agent_token="s3cret")
    await bench.report(gpu(0, fault="is lost"))
    assert bench.tokens[-1] == "Bearer s3cret"

    bench.configure(agent=None)
    assert (bench.fault(0), bench.hosts.status()[0]["agent"]) == ("", None)
    await until(lambda: not any("_watch" in repr(task) for task in asyncio.all_tasks()))


async def test_status_joins_the_file_and_the_agent(bench):
    bench.configure(gpus={"0-2": "V100-16GB"})
    busy = {"memory_used": 15 * 2**30 - 1, "utilization": 0.5, "power": 70, "temperature": 80, "throttled": ["heat"]}
    await bench.report(gpu(0, links=["GPU-1"], newer_field=1, **busy), gpu(1, links=["GPU-0"]))

    rig, plain = bench.hosts.status()

    assert (rig["name"], rig["nvlink"], rig["agent"]["state"]) == ("rig", [[0, 1]], "up")
    assert rig["gpus"][0] == gpu(0, low_memory=True, fault=None, **busy)
    assert (rig["gpus"][2]["name"], rig["gpus"][2]["memory_total"]) == ("V100-16GB", 16 * 2**30)
    assert (plain["name"], plain["agent"], [each["index"] for each in plain["gpus"]]) == ("plain", None, [3])
    assert bench.hosts.cards()["rig"][1].memory_gib == 15


@pytest.mark.parametrize(("nvlink", "spans"), [([], [False, True]), ([[1, 2]], [True, False])], ids=["agent", "file"])
async def test_an_agents_links_show_which_lanes_span_boards_unless_the_file_says(bench, nvlink, spans):
    lanes = {"a": {"url": "http://rig:1", "gpus": [0, 1]}, "b": {"url": "http://rig:2", "gpus": [1, 2]}}
    config = Config.model_validate({"hosts": {"rig": {"agent": bench.url, "nvlink": nvlink}}, "lanes": lanes})
    bench.hosts.configure(config)
    await bench.report(*(gpu(index, links=[f"GPU-{index ^ 1}"]) for index in range(4)))

    linked = bench.hosts.with_links(config)

    assert [place(lane, linked).spans_boards for lane in config.lanes.values()] == spans


async def test_each_new_recoverable_xid_is_one_setback(bench):
    def after(count):
        return gpu(0), gpu(1, recoverable_xid={"number": 94, "count": count})

    bench.answer = {"gpus": after(1)}  # from before the gateway started
    bench.configure()
    await bench.report(*after(1))
    assert bench.setbacks == []

    await bench.report(*after(2))
    await bench.report(*after(2), started_at=5)  # a new agent, which counts afresh
    first, second = bench.setbacks
    assert (first.xid, first) == (94, second)
    places = [("rig", {1}), ("rig", {0, 1}), ("rig", {0}), ("rig", None), ("plain", {1})]
    hit = [first.hits(Placement(host, gpus and frozenset(gpus))) for host, gpus in places]
    assert hit == [True, True, False, False, False]

    await bench.report(after(3)[1], started_at=5)
    assert bench.setbacks[-1].hits(Placement("rig", None))
