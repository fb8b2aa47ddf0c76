"""`make simulate`: plays many seeds, or replays one and prints what happened."""

import argparse
import math
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.invariants import breaches
from tests.simulation.judging import Totals, judge
from tests.simulation.scenario import SIZE, draw
from tests.simulation.world import play

SEEDS = 200
SHOWN_BREACHES = 3  # of each seed
PROGRESS_EVERY = 100  # seeds


def replay(seed, size):
    scenario = draw(seed, size)
    history = play(scenario)
    found = breaches(history)
    print(f"{scenario.kind} traffic on {scenario.replicas} replicas, with Redis {scenario.redis_delay} s away")
    print(*scenario.lanes, scenario.keys, scenario.layout, *history.decisions(), *found, sep="\n")
    return not found


def sweep(seeds, size, workers):
    """An interrupted sweep still prints its totals."""
    totals, played, failed = Totals(), 0, []
    pool = ProcessPoolExecutor(workers)
    try:
        for seed, (found, own) in zip(seeds, pool.map(partial(judge, size=size), seeds), strict=True):
            totals.add(own)
            played += 1
            if found:
                failed.append(seed)
                print(f"Replay with `{replay_command(seed, size)}`:", *found[:SHOWN_BREACHES], sep="\n  ", flush=True)
            if played % PROGRESS_EVERY == 0:
                print(f"{played:,} of {len(seeds):,} seeds, {len(failed)} failed", file=sys.stderr)
    finally:
        print(f"{played:,} seeds from {seeds.start}, {len(failed)} failed{f': {failed}' if failed else '.'}")
        print_totals(totals)
        pool.shutdown(cancel_futures=True)
    return not failed


def replay_command(seed, size):
    return f"make simulate SEED={seed}" + ("" if size == SIZE else f" ARGS=--size={size}")


def print_totals(totals):
    print(f"{totals.outcomes.total():,} requests simulated: {listed(totals.outcomes)}.")
    print(f"{totals.mishaps.total():,} mishaps: {listed(totals.mishaps)}.")
    print(f"They had {listed(totals.counted)}.")
    print(f"It took {totals.cpu_seconds:,.0f} s of CPU.", flush=True)


def listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--seed", type=int, help="replay this seed")
    amount.add_argument("--seeds", type=positive, default=SEEDS, help="play this many seeds (%(default)s)")
    amount.add_argument("--requests", type=positive, help="play as many seeds as make this many requests")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--size", type=positive, default=SIZE, help="requests in each seed (%(default)s)")
    parser.add_argument("--workers", "--jobs", type=positive, help="processes; one for each core by default")
    given = parser.parse_args()
    if given.seed is not None:
        return replay(given.seed, given.size)
    count = math.ceil(given.requests / given.size) if given.requests else given.seeds
    return sweep(range(given.first, given.first + count), given.size, given.workers)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
