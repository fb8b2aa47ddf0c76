"""Floors kept, throughput and waits under overload: Pacelane beside HAProxy, uncapped and with its best caps."""

import asyncio
import itertools
import random
from contextlib import AsyncExitStack
from typing import NamedTuple

from bench import chart, load, proxies, report
from bench.report import percentile
from bench.scenarios import JITTER, SCENARIOS
from gateway.simulator import Device, Engine

GOAL = 0.99  # the share of floors that caps must keep to be ranked by throughput
TOO_LATE = 0.025  # seconds at p99; a step of the simulator is about this long

TITLE = "Speed floors under load (simulated)"
NOTE = (
    "Simulated engines, not real GPUs. Pacelane is told no speeds; HAProxy's caps on streams are the best of a search."
)
COLUMNS = (
    ("Floors kept", lambda result: result.kept, "{:.1%}"),
    ("Total tokens/s", lambda result: result.throughput, "{:.0f}"),
    ("Wait for first token, p99", lambda result: result.wait_p99, "{:.1f} s"),
)


class Result(NamedTuple):
    name: str
    requests: int
    kept: float  # a share; a request that failed did not keep its floor
    throughput: float
    wait_p50: float
    wait_p99: float


async def start_engines(stack, scenario):
    """A fleet for one proxy alone: (lane, engine) pairs."""
    devices, fleet = {lane.gpu: Device() for lane in scenario.lanes}, []
    for seed, lane in enumerate(scenario.lanes):
        engine = Engine(model=lane.route, curve=lane.kind.curve, device=devices[lane.gpu], jitter=JITTER, seed=seed)
        fleet.append((lane, await stack.enter_async_context(engine)))
    return fleet


def routes_file(scenario, fleet):
    """What an admin knows without measuring: where each lane is, and its model's experts."""
    lanes, routes = {}, {route: {"lanes": [], "floor": scenario.floor} for route in scenario.routes}
    for number, (lane, engine) in enumerate(fleet):
        name = f"{lane.kind.name}-{number}"
        lanes[name] = {"url": engine.url, "gpus": [lane.gpu]}
        if lane.kind.experts:
            lanes[name]["experts"] = dict(zip(("total", "active"), lane.kind.experts, strict=True))
        routes[lane.route]["lanes"].append(name)
    return {"lanes": lanes, "routes": routes}


async def start_contenders(stack, scenario):
    """Name -> URL: Pacelane, HAProxy uncapped, and then HAProxy with each combination of caps."""
    config = routes_file(scenario, await start_engines(stack, scenario))
    urls = {"Pacelane": (await stack.enter_async_context(proxies.running(proxies.pacelane, config))).url}
    grid = [dict(zip(scenario.caps, caps, strict=True)) for caps in itertools.product(*scenario.caps.values())]
    for caps in [{}, *grid]:
        backends = {route: [] for route in scenario.routes}
        for lane, engine in await start_engines(stack, scenario):
            backends[lane.route].append((engine, caps.get(lane.kind.name)))
        name = "HAProxy, " + (", ".join(f"{kind} ≤ {cap}" for kind, cap in caps.items()) or "uncapped")
        urls[name] = (await stack.enter_async_context(proxies.running(proxies.haproxy, backends))).url
    return urls


async def drive(url, scenario, seconds, seed):
    """Every proxy is offered the same requests in the same order, and takes as many as it has time for."""

    async def route_clients(route):
        dice = random.Random(f"{seed} {route}")

        def request():
            prompt, tokens = scenario.request(dice)
            return load.ask(session, load.chat_body(route, prompt), tokens, {"x-route": route})

        return await load.repeat(request, scenario.clients, seconds)

    async with load.client(url) as session:
        return list(itertools.chain(*await asyncio.gather(*map(route_clients, scenario.routes))))


def summarise(name, streams, floor, seconds):
    whole = [stream for stream in streams if stream.whole]
    # Only tokens written while every client was active count, so the thinning end of a run does not.
    end = min(stream.sent for stream in streams) + seconds
    tokens = sum(min(1 + (end - stream.first) * stream.speed, stream.tokens) for stream in whole if stream.first < end)
    kept = sum(stream.speed >= floor for stream in whole) / len(streams)
    waits = [stream.wait for stream in streams]
    return Result(name, len(streams), kept, tokens / seconds, percentile(waits, 0.5), percentile(waits, 0.99))


def best_caps(results):
    """The most throughput among those that reach the goal; failing that, the most floors kept."""
    return max(results, key=lambda result: (min(result.kept, GOAL), result.throughput))


async def measure(scenario, seconds, seed, lateness):
    async with AsyncExitStack() as stack:
        urls = await start_contenders(stack, scenario)
        stack.callback(asyncio.create_task(load.watch_lateness(lateness)).cancel)
        runs = await asyncio.gather(*(drive(url, scenario, seconds, seed) for url in urls.values()))
    return [summarise(name, streams, scenario.floor, seconds) for name, streams in zip(urls, runs, strict=True)]


def print_table(groups):
    """The first result of each group is Pacelane's."""
    rows = [
        [
            title if result is results[0] else "",
            result.name,
            result.requests,
            f"{result.kept:.1%}",
            f"{result.throughput:.0f}",
            report.ratio(result.throughput, results[0].throughput),
            f"{result.wait_p50:.1f}",
            f"{result.wait_p99:.1f}",
        ]
        for title, results in groups.items()
        for result in results
    ]
    head = ["Scenario", "Proxy", "Requests", "Floors kept", "Tokens/s", "÷ Pacelane", "Wait p50, s", "Wait p99, s"]
    report.table(head, rows, labels=2)


async def main(options):
    seconds = options.seconds or (10 if options.quick else 80)
    chosen, everything, lateness = {}, {}, []
    for name in options.scenario or SCENARIOS:
        scenario = SCENARIOS[name]._replace(clients=options.clients or SCENARIOS[name].clients)
        report.progress(f"{name}: {seconds:g} s")
        ours, uncapped, *capped = results = await measure(scenario, seconds, options.seed, lateness)
        title = f"{scenario.title}, floor {scenario.floor:g}, {scenario.clients * len(scenario.routes)} clients"
        chosen[title], everything[title] = [ours, best_caps(capped), uncapped], results
    late = percentile(lateness, 0.99)
    print_table(everything if options.all_caps else chosen)
    report.method(
        f"Simulated engines. Clients ask again as soon as they are answered, for {seconds:g} s, with seed "
        f"{options.seed}. Pacelane starts cold, told where lanes are and their experts, but no speeds. HAProxy "
        f"{proxies.system_version('haproxy')} balances by least connections. Every cap on streams per lane that could "
        f"keep the floor is tried; the best has the most throughput with {GOAL:.0%} of floors kept. All proxies run at "
        "once, each on its own copy of the fleet. A wait is the time to the first token, prefill included. The "
        f"simulator's clock ran {late * 1000:.0f} ms late at p99.",
        options.quick,
    )
    if late > TOO_LATE:
        print(report.TOO_BUSY)
    if options.chart:
        chart.save(options.chart, chart.draw(TITLE, NOTE, COLUMNS, chosen))
