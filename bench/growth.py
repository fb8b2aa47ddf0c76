"""How cost grows with ten times the lanes and waiters, and with ten times the request."""

import base64
import random
import statistics

from bench import admissions, load, proxies, report
from bench.report import MB, figure

SMALL_ROUTE = 5  # lanes
WAITERS_PER_LANE = 10
SIZES = (400_000, 4_000_000)  # bytes
IMAGE_BYTES = 100_000  # in base64


def admission_table(quick):
    small, rounds, repeats = (10, 50, 3) if quick else (50, 400, 7)
    rows = []
    for layout, per_route in (("One route over all lanes", None), (f"Routes of {SMALL_ROUTE} lanes", SMALL_ROUTE)):
        for queue, waiters in ((f"{WAITERS_PER_LANE} waiters a lane", WAITERS_PER_LANE), ("Empty", 0)):
            fleets = [admissions.Fleet(lanes, per_route or lanes, lanes * waiters) for lanes in (small, 10 * small)]
            # By turns, so that both sizes meet the same noise.
            runs = [[fleet.seconds_per_admission(rounds) * 1e6 for fleet in fleets] for _ in range(repeats)]
            few, many = map(statistics.median, zip(*runs, strict=True))
            rows.append([layout, queue, figure(few), figure(many), report.ratio(many, few)])
    report.table(["Routes", "Queue", f"{small} lanes, µs", f"{10 * small} lanes, µs", "Growth"], rows, labels=2)
    report.method(
        "CPU per admission in the pure core: a stream ends, a request with a floor arrives, and one starts. Lanes are "
        f"measured and have no neighbours. With waiters they are full, and without, half full. The median of {repeats} "
        f"runs of {rounds}.",
        quick,
    )


def text(dice, size):
    return load.prose(dice, size // 4)[:size]


def images(dice, size):
    def image():
        data = base64.b64encode(dice.randbytes(IMAGE_BYTES * 3 // 4)).decode()
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    return [{"type": "text", "text": "Compare these."}, *(image() for _ in range(size // IMAGE_BYTES))]


async def cost(engine, proxy, body, repeats):
    """Time in ms, the gateway's CPU in ms, and the rise of its memory in MB."""
    async with load.client(proxy.url) as session:
        streams = [await load.ask(session, load.chat_body("m", "A small request, to warm up"), 1)]
        resident, before = proxy.reset_peak(), proxy.cpu_seconds()
        for _ in range(repeats):
            streams.append(await load.ask(session, body, 1))
            engine.requests.clear()
        used = proxy.cpu_seconds() - before
    load.expect_whole(streams, f"{len(body)} bytes")
    wait = statistics.median(stream.wait for stream in streams[1:])
    return wait * 1000, used / repeats * 1000, (proxy.peak_bytes() - resident) / MB


async def body_table(contents, quick):
    repeats, rows = 3 if quick else 40, []
    async with load.fast_engine() as engine:
        load.recite(engine, 1)
        engine.context = max(SIZES)
        config = {"lanes": {"fast": {"url": engine.url, "context": engine.context}}}
        for content in contents:
            costs = []
            for size in SIZES:
                # A new process each time, since one that has grown would reuse its memory.
                async with proxies.running(proxies.pacelane, config) as proxy:
                    body = load.chat_body("m", CONTENTS[content](random.Random(1), size))
                    costs.append(await cost(engine, proxy, body, repeats))
            measures = ("Time to first token, ms", "Gateway CPU, ms", "Peak memory over rest, MB")
            for measure, small, large in zip(measures, *costs, strict=True):
                rows.append([content, measure, figure(small), figure(large), report.ratio(large, small)])
    report.table(["Content", "Measure", "400 KB", "4 MB", "Growth"], rows, labels=2)
    report.method(
        f"{repeats} requests, one at a time, through the gateway to a simulated engine that parses each and answers at "
        f"once. Time is the median, and includes the engine's. Images are {IMAGE_BYTES // 1000} KB each in base64. "
        "Linear growth is 10×.",
        quick,
    )


CONTENTS = {"text": text, "images": images}


async def main(options):
    admission_table(options.quick)
    await body_table(options.content or CONTENTS, options.quick)


if __name__ == "__main__":
    parser = report.options(__doc__)
    parser.add_argument("--content", action="append", choices=CONTENTS, help="of the large requests; default: both")
    report.run(main(parser.parse_args()))
