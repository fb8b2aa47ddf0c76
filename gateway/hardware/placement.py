"""Where a lane runs, and so which lanes are its neighbours."""

from dataclasses import dataclass

from gateway.config.models import Config, Lane


@dataclass(frozen=True, slots=True)
class Placement:
    host: str
    gpus: frozenset[int] | None = None  # None: unknown
    offloaded: bool = False
    spans_boards: bool = False

    @property
    def uses_ram(self) -> bool:
        return self.offloaded or self.gpus == frozenset()

    def shares_with(self, other: "Placement") -> bool:
        if self.host != other.host:
            return False
        if self.gpus is None or other.gpus is None:
            return True
        return not self.gpus.isdisjoint(other.gpus) or (self.uses_ram and other.uses_ram)


def place(lane: Lane, config: Config) -> Placement:
    gpus = None if lane.gpus is None else frozenset(lane.gpus)
    boards = host.nvlink if (host := config.hosts.get(lane.machine)) else []
    # GPUs that are on no board have no faster path to lose, so only leaving a board counts.
    known = gpus or frozenset()
    on_a_board = any(known.intersection(board) for board in boards)
    spans = on_a_board and not any(known.issubset(board) for board in boards)
    return Placement(lane.machine, gpus, bool(lane.experts and lane.experts.offloaded), spans)
