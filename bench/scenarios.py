"""The simulated fleets and traffic of the floor benchmark.

Speeds are from llama.cpp's batched-bench, as published by its maintainers: benches/dgx-spark/dgx-spark.md for the
DGX Spark, and ggerganov's table in its pull request 5351 for the V100. The cost of context, the jitter, the traffic
and the way that neighbours take turns are assumptions.
"""

import math
from typing import NamedTuple

from bench.load import prose
from gateway.simulator import Curve

CONTEXT_COST = 1e-7  # seconds a step, for each token of context in the batch
JITTER = 0.03  # the share by which a step's time varies
SHORT, LONG = (50, 400), (2000, 5000)  # prompt tokens
ANSWER = (24, 300)  # tokens


class Kind(NamedTuple):
    """One model on one sort of card."""

    name: str
    curve: Curve
    experts: tuple[int, int] | None = None


# OpenLLaMA-7B Q8_0, and gpt-oss-20b MXFP4.
V100 = Kind("V100", Curve({1: 76.3, 2: 68.1, 3: 59.3, 4: 60.3, 5: 49.8, 6: 41.8}, 2100, CONTEXT_COST))
SPARK = Kind("Spark", Curve({1: 80.1, 2: 54.9, 4: 39.0, 8: 34.0, 16: 27.3}, 4700, CONTEXT_COST), (32, 4))


class Lane(NamedTuple):
    kind: Kind
    gpu: int
    route: str = "chat"


class Scenario(NamedTuple):
    title: str
    lanes: tuple[Lane, ...]
    floor: float
    clients: int  # for each route
    long_share: float  # of prompts
    caps: dict[str, range]
    """The caps that HAProxy is tried with, by kind of lane: up to the most streams that decode at the floor."""

    @property
    def routes(self):
        return list(dict.fromkeys(lane.route for lane in self.lanes))

    def request(self, dice):
        """A prompt, and the length of its answer. No proxy is told that length: there is no `max_tokens`."""
        size = dice.randint(*(LONG if dice.random() < self.long_share else SHORT))
        tokens = round(math.exp(dice.uniform(*map(math.log, ANSWER))))
        return f"{prose(dice, size)} [[tokens={tokens}]]", tokens


SCENARIOS = {
    "chat": Scenario(
        "Short prompts on two unlike GPUs",
        lanes=(Lane(V100, 0), Lane(SPARK, 1)),
        floor=45,
        clients=10,
        long_share=0,
        caps={"V100": range(1, 6), "Spark": range(1, 3)},
    ),
    "documents": Scenario(
        "One prompt in five is a long document",
        lanes=(Lane(SPARK, 0), Lane(SPARK, 1)),
        floor=35,
        clients=12,
        long_share=0.2,
        caps={"Spark": range(1, 7)},
    ),
    "neighbours": Scenario(
        "Two models share one GPU",
        lanes=(Lane(V100, 0, "writer"), Lane(V100, 0, "checker")),
        floor=25,
        clients=5,
        long_share=0.1,
        caps={"V100": range(1, 5)},
    ),
}
