"""The NVML reader, through the real binding and a stand-in for the driver's library."""

from types import SimpleNamespace

import pytest

from gateway.hardware.agent import nvml as reader
from gateway.hardware.agent.nvml import Gpus, NoDriver
from gateway.hardware.readings import Reading, RecoverableXid

pytest_plugins = ["tests.hardware.agent.standin"]

GIB = 2**30
NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = "!4", "!9", "!15", "!16", "!18", "!999"


@pytest.mark.parametrize("driver", ["current", "old"])
def test_a_card_is_read_in_plain_units(nvml, driver):
    nvml.use_driver(driver)
    nvml.install(3, boards=[(0, 2)])
    nvml.set(0, clocks=0x1 | 0x4 | 0x20 | 0x40)
    gpus = Gpus()

    first, second, _ = gpus.read()

    assert first == Reading(
        0, "GPU-0abc", "Tesla V100-SXM2-32GB", 7.0, links=("GPU-2abc",), memory_total=32 * GIB, memory_used=8 * GIB,
        utilization=0.4, power=150, energy=0, temperature=55, throttled=("power cap", "heat"),
    )  # fmt: skip
    assert (second.links, second.throttled) == ((), ())  # being idle is not throttling
    assert gpus.driver == "580.95.05"


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("memory", {"memory_total", "memory_used"}),
        ("percent", {"utilization"}),
        ("milliwatts", {"power"}),
        ("celsius", {"temperature"}),
        ("capability", {"compute_capability"}),
        ("clocks", set()),
        ("links", set()),
    ],
)
@pytest.mark.parametrize("answer", [None, NO_PERMISSION, UNKNOWN])
def test_a_call_that_fails_costs_only_its_own_field(nvml, file, fields, answer):
    nvml.install(2)
    nvml.set(0, **{file: answer})

    reading = Gpus().read()[0]

    empty = {name for name in reading.__struct_fields__ if getattr(reading, name) is None}
    assert empty == {"fault", "recoverable_xid", *fields}


def test_energy_comes_from_the_counter_or_else_from_power(nvml, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100)
    monkeypatch.setattr(reader, "time", clock)
    nvml.install(4)
    nvml.set(1, millijoules=None)  # before Volta
    nvml.set(2, millijoules=None, milliwatts=None)
    gpus = Gpus()
    gpus.read()

    clock.monotonic = lambda: 102
    nvml.set(0, millijoules=5_250_000)
    nvml.set(3, millijoules=7)  # the counter has started again

    assert [each.energy for each in gpus.read()] == [250, 300, None, 300]


@pytest.mark.parametrize(("error", "fault"), [(LOST, "is lost"), (RESET_REQUIRED, "needs a reset")])
def test_a_lost_card_keeps_its_identity_and_can_come_back(nvml, error, fault):
    nvml.install(2, boards=[(0, 1)])
    gpus = Gpus()

    nvml.set(0, error=error)
    lost, other = gpus.read()
    assert (lost.uuid, lost.fault, lost.power, other.fault) == ("GPU-0abc", fault, None, None)

    nvml.set(0, error=None)
    assert gpus.read()[0].fault is None


@pytest.mark.parametrize(("error", "fault"), [(LOST, "is lost"), (NO_PERMISSION, None)])
def test_a_card_that_cannot_be_opened_does_not_hide_the_others(nvml, error, fault):
    nvml.install(3, boards=[(0, 1, 2)])
    nvml.set(1, error=error)
    gpus = Gpus()

    assert gpus.watch_xids() == [1]
    first, second, third = gpus.read()
    assert second == Reading(1, fault=fault)
    assert (first.links, third.links) == (("GPU-2abc",), ("GPU-0abc",))


def test_only_a_serious_xid_is_a_fault_and_it_stands(nvml):
    nvml.install(3)
    nvml.xid(0, 48)  # from before the agent started
    gpus = Gpus()
    assert gpus.watch_xids(ignored={63}) == []

    for index, xid in ((0, 13), (0, 31), (1, 79), (1, 45), (2, 63)):
        nvml.xid(index, xid)
    gpus.read()
    readings = gpus.read()

    assert [each.xids for each in readings] == [(13, 31), (79, 45), (63,)]
    assert [bool(each.fault) for each in readings] == [False, True, False]
    assert "Xid 79" in readings[1].fault


def test_a_recoverable_xid_is_counted_and_hides_no_serious_one(nvml):
    nvml.install(4)
    gpus = Gpus()
    gpus.watch_xids(ignored={92})

    for index, xid in ((0, 8), (0, 94), (0, 13), (1, 48), (1, 63), (2, 92), (3, 94), (3, 95)):
        nvml.xid(index, xid)
    readings = gpus.read()

    latest = [RecoverableXid(94, count=2), RecoverableXid(63, count=1), None, RecoverableXid(94, count=1)]
    assert [each.recoverable_xid for each in readings] == latest
    assert [bool(each.fault) for each in readings] == [False, True, False, True]


def test_a_corrected_link_error_is_recoverable(nvml):
    nvml.install(1)
    gpus = Gpus()
    gpus.watch_xids()
    nvml.xid(0, 121)

    [reading] = gpus.read()
    assert (reading.fault, reading.recoverable_xid) == (None, RecoverableXid(121, count=1))


def test_a_change_of_recovery_action_is_a_fault_only_while_the_driver_asks_for_one(nvml):
    nvml.install(4)
    gpus = Gpus()
    gpus.watch_xids()
    for index, action in enumerate((0, None, 1, 1)):
        nvml.set(index, recovery=action)
        nvml.xid(index, 154)
    nvml.xid(3, 79)

    assert [bool(each.fault) for each in gpus.read()] == [False, False, True, True]
    for index in (2, 3):
        nvml.set(index, recovery=0)
    readings = gpus.read()
    assert [bool(each.fault) for each in readings] == [False, False, False, True]
    assert not any(each.recoverable_xid for each in readings)


def test_a_driver_without_events_is_still_read(nvml):
    nvml.install(2)
    nvml.set(None, events=None)
    gpus = Gpus()

    assert gpus.watch_xids() == [0, 1]
    assert [each.power for each in gpus.read()] == [150, 150]


@pytest.mark.parametrize("driver", ["current", "old", "oldest"])
def test_processes_are_listed_by_card(nvml, driver):
    nvml.use_driver(driver)
    nvml.install(3)
    nvml.set(0, processes=f"41 {GIB} 42 {2**64 - 1}")
    nvml.set(2, processes=None)

    assert Gpus().processes() == {0: {41: GIB, 42: None}, 1: {}, 2: {}}


@pytest.mark.parametrize(
    ("driver", "error", "words"),
    [
        ("none", None, "install NVIDIA's driver"),
        ("current", NOT_LOADED, "kernel module"),
        ("current", MISMATCH, "reboot"),
        ("current", UNKNOWN, "nvidia-smi"),
    ],
)
def test_no_driver_is_explained(nvml, driver, error, words):
    nvml.use_driver(driver)
    nvml.set(None, error=error)

    with pytest.raises(NoDriver, match=words):
        Gpus()
