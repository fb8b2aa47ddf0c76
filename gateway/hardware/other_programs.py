"""Finds programs that load a lane's GPU and are no lane's engine. Where one may be an engine, it is taken for one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gateway.hardware.findings import GIB, MOST_NAMED, Finding
from gateway.hardware.readings import Program, Reading

BUSY = 0.1  # the share of a card's time
LARGE = GIB  # bytes; an idle desktop holds less


class Tenant(NamedTuple):
    """A lane, as far as its host's GPUs are concerned."""

    name: str
    port: int  # of its server
    gpus: frozenset[int] | None  # None: unknown
    loaded: bool  # its engine may be on its GPUs now


def find(tenants: Sequence[Tenant], readings: Mapping[int, Reading]) -> Iterator[Finding]:
    """For the lanes of one host, and its agent's readings."""
    seen_ports = {port for reading in readings.values() for each in reading.programs for port in each.ports}
    own_ports = {tenant.port for tenant in tenants}
    for index, reading in readings.items():
        possible = [tenant for tenant in tenants if tenant.gpus is None or index in tenant.gpus]
        unseen = {tenant.port for tenant in possible if tenant.loaded} - seen_ports
        others = _less_engines([each for each in reading.programs if own_ports.isdisjoint(each.ports)], len(unseen))
        if loading := [each for each in others if _is_busy(each) or (each.memory or 0) >= LARGE]:
            ports_here = {port for each in reading.programs for port in each.ports}
            for tenant in possible:
                if tenant.gpus or len(readings) == 1 or tenant.port in ports_here:
                    yield _finding(tenant.name, index, loading)


def _less_engines(programs: list[Program], unseen_servers: int) -> list[Program]:
    """The largest first. The ports of an engine in a container, or of another user, cannot be seen."""
    programs = sorted(programs, key=lambda each: -(each.memory or 0))
    if not unseen_servers:
        return programs
    rest = [each for each in programs if each.name and not each.like_engine]
    return rest[max(unseen_servers - (len(programs) - len(rest)), 0) :]


def _is_busy(program: Program) -> bool:
    return (program.utilization or 0) >= BUSY


def _finding(lane: str, index: int, programs: list[Program]) -> Finding:
    """Only a note if all are known to be idle."""
    slows = any(_is_busy(each) or each.utilization is None for each in programs)
    worst = sorted(programs, key=lambda each: not _is_busy(each))[:MOST_NAMED]
    names = ", ".join(map(_describe, worst)) + (" and others" if len(programs) > MOST_NAMED else "")
    harm = "can slow the lane" if slows else "leaves the lane less memory"
    message = f"its GPU {index} is also used by {names}, which {harm}; move that to another GPU, or stop it"
    return Finding("other_program", lane, message, slows)


def _describe(program: Program) -> str:
    figures = [f"{program.memory / GIB:.1f} GiB"] if program.memory else []
    figures += [f"{program.utilization:.0%} of its time"] if program.utilization else []
    return f"{program.name or 'a program that the agent cannot see'} ({', '.join(figures)})"
