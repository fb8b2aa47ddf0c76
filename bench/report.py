"""What every benchmark's command line and output have in common."""

import argparse
import asyncio
import math
import os
import platform
import re
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil

from scripts.cache import Unavailable
from scripts.engines import StartFailed

MB = 1e6
TOO_BUSY = "The machine was too busy for the simulator to keep its speeds. Do not rely on these figures."


def options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="a short run, whose figures are only rough")
    return parser


def positive(text):
    """The type of an option."""
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def run(benchmark):
    """Run a coroutine."""
    with tidy_exit():
        asyncio.run(benchmark)


@contextmanager
def tidy_exit(*expected):
    """SIGTERM acts as Ctrl-C does, so that servers are stopped. An `expected` error ends in its message alone."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script starts its background jobs with it ignored
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        yield
    except (Unavailable, StartFailed, *expected) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


def progress(text):
    print(text, file=sys.stderr, flush=True)


def table(head, rows, labels=1):
    print(markdown(head, rows, labels), flush=True)


def markdown(head, rows, labels=1):
    """A table. Columns after the first `labels` hold figures."""
    rule = ["---" if column < labels else "---:" for column in range(len(head))]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, rule, *rows))


def method(text, quick):
    """Print how the table above was measured, and on what."""
    print(f"{method_text(text, quick)}\n", flush=True)


def method_text(text, quick):
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    machine = (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, Python {platform.python_version()}, "
        f"load average {os.getloadavg()[0]:.1f}"
    )
    return f"{'A quick run: figures are rough. ' if quick else ''}{text} Machine: {machine}."


def percentile(values, share):
    """By nearest rank."""
    ordered = sorted(values)
    return ordered[max(math.ceil(share * len(ordered)) - 1, 0)] if ordered else math.nan


def figure(value):
    """About three significant digits, and no exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def ratio(value, base):
    return f"{figure(value / base)}×" if base > 0 else "n/a"
