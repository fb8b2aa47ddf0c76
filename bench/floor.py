"""Good requests and work done on simulated engines: Pacelane beside HAProxy's best settings, on a request trace."""

import multiprocessing
import random
import sys
from functools import partial
from pathlib import Path

from bench import balancer, chart, overload, proxies, replay, report, traces
from bench.scenarios import SCENARIOS

SECONDS, QUICK_SECONDS = 270, 20
WARM_UP = 1 / 9  # of the counted time
PER_MINUTE = 18  # people's requests; served one at a time, typical chats would fill one lane of the three

TITLE = "Good requests and work done (simulated GPUs)"
COLUMNS = (
    ("People's requests that were good", lambda result: result.good, "{:.0%}"),
    ("Batch tokens/s", lambda result: result.work, "{:,.0f}"),
)


def make_workload(options):
    seconds = options.seconds or (QUICK_SECONDS if options.quick else SECONDS)
    warm_up = seconds * WARM_UP
    chats = traces.read(options.trace) if options.trace else traces.synthetic_chats(options.seed)
    documents = traces.read(options.documents) if options.documents else traces.synthetic_documents(options.seed)

    dice = random.Random(options.seed)
    people = traces.thin(chats, warm_up + seconds, options.per_minute, dice)
    if not any(request.at >= warm_up for request in people):
        raise traces.BadTrace(
            f"No request falls in the {seconds:g} s that are counted, after {warm_up:.3g} s of warm-up. "
            "Give a longer trace, a higher --per-minute or another --seed."
        )
    dice.shuffle(documents)
    return replay.Workload(people, documents[:1000], warm_up, seconds)


def measure(workload):
    """Pacelane's result, and HAProxy's for each setting. Each has a process, so that none delays another's timers."""
    sessions = {request.session for request in workload.people}
    contenders = [None, *balancer.settings(sessions_return=len(sessions) < len(workload.people))]
    report.progress(f"{len(contenders)} contenders side by side, for {workload.warm_up + workload.seconds:.0f} s")
    with multiprocessing.Pool(len(contenders), initializer=replay.obey_only_the_pool) as pool:
        results = {result.name: result for result in pool.imap_unordered(partial(replay.run, workload), contenders)}
    return results["Pacelane"], [results[setting.name] for setting in contenders[1:]]


def unbeaten(results):
    """Those that no other beats on both counts, from the best for good requests to the best for work."""
    best = []
    for result in sorted(results, key=lambda result: (result.good, result.work), reverse=True):
        if not best or result.work > best[-1].work:
            best.append(result)
    return best


def sources(options):
    people = options.trace.name if options.trace else "a synthetic trace"
    documents = options.documents.name if options.documents else "a synthetic trace"
    return f"People's requests are from {people}, and documents from {documents}."


def full_table(results):
    head = ["Proxy", "Good", "Batch tokens/s", "Started in time", "Floors kept", "First token, p50", "p99", "Failed"]
    rows = [
        [
            result.name,
            f"{result.good:.1%}",
            f"{result.work:,.0f}",
            f"{result.started:.1%}",
            f"{result.kept:.1%}",
            f"{result.wait_p50:.1f} s",
            f"{result.wait_p99:.1f} s",
            result.failed,
        ]
        for result in results
    ]
    return report.markdown(head, rows)


def method(options, workload, ours, lag):
    text = (
        f"Simulated engines. {sources(options)} {ours.requests} requests of people were counted in "
        f"{workload.seconds:g} s, after {workload.warm_up:.3g} s of warm-up, with seed {options.seed}. HAProxy is "
        f"{proxies.system_version('haproxy')}. Timers ran {lag * 1000:.0f} ms late at p99 in the worst process; up to "
        f"{replay.TOO_LATE * 1000:.0f} ms is sound."
    )
    return report.method_text(text, options.quick)


def draw(options, ours, theirs):
    heading = f"Pacelane, and those of {len(theirs)} HAProxy settings that no other beats on both counts"
    return chart.draw(TITLE, sources(options), COLUMNS, {heading: [ours, *unbeaten(theirs)]})


def main(options):
    workload = make_workload(options)
    ours, theirs = measure(workload)
    theirs.sort(key=lambda result: (result.good, result.work), reverse=True)
    lag = max(result.lag for result in [ours, *theirs])

    print(f"{full_table([ours, *theirs])}\n{method(options, workload, ours, lag)}\n", flush=True)
    if options.chart:
        chart.save(options.chart, draw(options, ours, theirs))
    if lag > replay.TOO_LATE:
        print(report.TOO_BUSY)


def parse_options(arguments):
    parser = report.options(__doc__)
    parser.add_argument("--trace", type=Path, help=f"people's requests: {traces.FORMATS}; default: synthetic")
    parser.add_argument("--documents", type=Path, help="a trace with the sizes of batch work; default: synthetic")
    parser.add_argument("--per-minute", type=report.positive, default=PER_MINUTE, help="people's requests")
    parser.add_argument("--seconds", type=report.positive, help="that are counted")
    parser.add_argument("--seed", type=int, default=1, help="picks the stretch of the trace, and its sessions")
    parser.add_argument("--chart", type=Path, help="an SVG to write")
    group = parser.add_argument_group("floors under overload", "any of these runs that benchmark instead")
    group.add_argument("--overload", action="store_true", help="every scenario")
    group.add_argument("--scenario", action="append", choices=SCENARIOS, help="repeatable")
    group.add_argument("--clients", type=int, help="for each route, in place of the scenario's own number")
    group.add_argument("--all-caps", action="store_true", help="show every cap that was tried")

    options = parser.parse_args(arguments)
    options.overload = any((options.overload, options.scenario, options.clients, options.all_caps))
    if options.overload and (options.trace or options.documents):
        parser.error("the overload scenarios take no trace")
    return options


if __name__ == "__main__":
    options = parse_options(sys.argv[1:])
    if options.overload:
        report.run(overload.main(options))
    else:
        with report.tidy_exit(traces.BadTrace):
            main(options)
