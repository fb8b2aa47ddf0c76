"""`make simulate`: plays many seeds, or replays one and prints what happened."""

import argparse
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.invariants import breaches
from tests.simulation.scenario import draw
from tests.simulation.world import play

SHOWN_BREACHES = 3  # of each seed


def replay(seed):
    scenario = draw(seed)
    history = play(scenario)
    found = breaches(history)
    print(*scenario.lanes, scenario.keys, scenario.layout, *history.decisions(), *found, sep="\n")
    return not found


def judge(seed):
    """The breaches, and how the requests ended."""
    try:
        history = play(draw(seed))
        return breaches(history), Counter(each.outcome for each in history.exchanges if each.ended)
    except Exception:
        return [traceback.format_exc()], Counter()


def sweep(seeds, jobs):
    outcomes, failed = Counter(), 0
    with ProcessPoolExecutor(jobs) as pool:
        for seed, (found, ended) in zip(seeds, pool.map(judge, seeds), strict=True):
            outcomes += ended
            if found:
                failed += 1
                print(f"Replay with `make simulate SEED={seed}`:", *found[:SHOWN_BREACHES], sep="\n  ", flush=True)
    print(f"{len(seeds)} seeds, {failed} failed. {outcomes.total()} requests simulated:")
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, help="replay this seed")
    parser.add_argument("--seeds", type=int, default=2000, help="how many to play")
    parser.add_argument("--first", type=int, default=0, help="the seed to begin with")
    parser.add_argument("--jobs", type=int, help="processes; one for each core by default")
    given = parser.parse_args()
    if given.seed is not None:
        return replay(given.seed)
    return sweep(range(given.first, given.first + given.seeds), given.jobs)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
