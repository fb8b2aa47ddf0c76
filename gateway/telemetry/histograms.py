"""Histograms for /metrics, kept as plain counts.

The SDK can read counters when it collects, but must be handed each of a histogram's values, at a twentieth of a
request's CPU. So it gets them only when there is an exporter to send them to.
"""

import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from opentelemetry.metrics import Histogram as Instrument
from opentelemetry.metrics import Meter
from prometheus_client.metrics_core import HistogramMetricFamily
from prometheus_client.registry import Collector

MOST_SERIES = 2000  # as in the SDK. Each new pod is a new lane, so the series longest unused makes room


@dataclass(slots=True)
class _Series:
    counts: list[int]  # for each bucket alone, and last for what is over them all
    total: float = 0


class Histogram(Collector):
    def __init__(self, name: str, unit: str, description: str, labels: Sequence[str], buckets: Sequence[float]) -> None:
        """Names are in OpenTelemetry's spelling. `unit` is `s` or empty, and `buckets` are upper bounds."""
        self._name, self._unit, self._description = name, unit, description
        self._labels, self._buckets = labels, buckets
        self._series: OrderedDict[tuple[str, ...], _Series] = OrderedDict()  # by label values; the latest used last
        self._exported: Instrument | None = None

    def export_through(self, meter: Meter) -> None:
        self._exported = meter.create_histogram(
            self._name, self._unit, self._description, explicit_bucket_boundaries_advisory=self._buckets
        )

    def record(self, value: float, *labels: str) -> None:
        if not 0 <= value < math.inf:
            return
        series = self._series.get(labels) or self._new_series(labels)
        self._series.move_to_end(labels)
        series.counts[bisect_left(self._buckets, value)] += 1
        series.total += value
        if self._exported:
            self._exported.record(value, dict(zip(self._labels, labels, strict=True)))

    def _new_series(self, labels: tuple[str, ...]) -> _Series:
        if len(self._series) >= MOST_SERIES:
            self._series.popitem(last=False)
        self._series[labels] = _Series([0] * (len(self._buckets) + 1))
        return self._series[labels]

    def collect(self) -> Iterator[HistogramMetricFamily]:
        """Called from a thread, so it works on copies."""
        name = self._name.replace(".", "_") + ("_seconds" if self._unit == "s" else "")
        family = HistogramMetricFamily(name, self._description, labels=[n.replace(".", "_") for n in self._labels])
        bounds = [*map(str, self._buckets), "+Inf"]
        for labels, series in self._series.copy().items():
            family.add_metric(labels, list(zip(bounds, accumulate(series.counts.copy()), strict=True)), series.total)
        if family.samples:
            yield family
