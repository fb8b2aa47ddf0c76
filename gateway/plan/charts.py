"""Charts as inline SVG. Positions are percentages, so a chart takes any width while its text keeps its size."""

import math
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import pairwise
from typing import NamedTuple

Point = tuple[float, float | None]  # a gap where the second is None

TICKS = 4  # at most, after 0
BAR, ROW_GAP, LABEL = 16, 12, 20  # pixels
LONGEST_BAR = 72  # percent of the width, which leaves room for its figure


class Axis(NamedTuple):
    """It begins at 0."""

    top: float
    step: float
    label: Callable[[float], str]

    @classmethod
    def up_to(cls, highest: float, label: Callable[[float], str]) -> "Axis":
        highest = highest or 1
        power = 10 ** math.floor(math.log10(highest / TICKS))
        step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor * TICKS >= highest)
        return cls(step * math.ceil(highest / step), step, label)

    @property
    def ticks(self) -> list[float]:
        return [self.step * number for number in range(round(self.top / self.step) + 1)]

    def percent(self, value: float) -> float:
        return round(100 * value / self.top, 2)


def lines(title: str, series: Mapping[str, Sequence[Point]], x: Axis, y: Axis, goal: float | None = None) -> str:
    """Draws each series in the style of the class that its name is, in lower case."""
    parts = []
    for tick in y.ticks:
        level = 100 - y.percent(tick)
        parts.append(f'<line class="grid" x2="100%" y1="{level}%" y2="{level}%"/>')
        parts.append(f'<text x="-8" y="{level}%" dy="4" text-anchor="end">{escape(y.label(tick))}</text>')
    for tick in x.ticks:
        parts.append(f'<text x="{x.percent(tick)}%" y="100%" dy="20" text-anchor="middle">{x.label(tick)}</text>')
    if goal is not None:
        level = 100 - y.percent(goal)
        parts.append(f'<line class="goal" x2="100%" y1="{level}%" y2="{level}%"/>')
    for name, points in series.items():
        parts.append(f'<g class="{escape(name.lower())}">{_line(name, points, x, y)}</g>')
    return f'<div class="plot"><svg role="img" aria-label="{escape(title)}" height="180">{"".join(parts)}</svg></div>'


def _line(name: str, points: Sequence[Point], x: Axis, y: Axis) -> str:
    parts = []
    for (x1, y1), (x2, y2) in pairwise(points):
        if y1 is not None and y2 is not None:
            start = f'x1="{x.percent(x1)}%" y1="{100 - y.percent(y1):.2f}%"'
            parts.append(f'<line {start} x2="{x.percent(x2)}%" y2="{100 - y.percent(y2):.2f}%"/>')
    for across, value in points:
        if value is not None:
            tip = f"<title>{escape(f'{name}: {y.label(value)} at {x.label(across)}')}</title>"
            parts.append(f'<circle cx="{x.percent(across)}%" cy="{100 - y.percent(value):.2f}%" r="2.5">{tip}</circle>')
    return "".join(parts)


def bars(title: str, groups: Mapping[str, Mapping[str, float]], label: Callable[[float], str]) -> str:
    """`groups` has each group's heading, and its value in each series."""
    longest = max(value for values in groups.values() for value in values.values()) or 1
    parts, top = [], 0
    for heading, values in groups.items():
        parts.append(f'<text class="name" y="{top + 13}">{escape(heading)}</text>')
        top += LABEL
        for name, value in values.items():
            width = f"{LONGEST_BAR * value / longest:.2f}%"
            parts.append(f'<rect class="{escape(name.lower())}" y="{top}" width="{width}" height="{BAR - 3}" rx="2"/>')
            parts.append(f'<text x="{width}" dx="6" y="{top + 11}">{escape(label(value))}</text>')
            top += BAR
        top += ROW_GAP
    return f'<svg role="img" aria-label="{escape(title)}" height="{top}">{"".join(parts)}</svg>'
