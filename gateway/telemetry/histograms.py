"""Histograms for /metrics, from prometheus_client.

The OpenTelemetry SDK takes a twentieth of a request's CPU to record them, so it gets the values only for an exporter.
"""

import math
from collections.abc import Iterator, Sequence

import prometheus_client
from cachetools import LRUCache
from opentelemetry.metrics import Histogram as Instrument
from opentelemetry.metrics import Meter
from prometheus_client.registry import Collector

MOST_SERIES = 2000  # as in the SDK. Each new pod is a new lane, so the series longest unused makes room


class Histogram(Collector):
    def __init__(self, name: str, unit: str, description: str, labels: Sequence[str], buckets: Sequence[float]) -> None:
        """Names are in OpenTelemetry's spelling. `unit` is `s` or empty, and `buckets` are upper bounds."""
        self._name, self._unit, self._description = name, unit, description
        self._labels, self._buckets = labels, buckets
        self._scraped = prometheus_client.Histogram(
            name.replace(".", "_") + ("_seconds" if unit == "s" else ""),
            description,
            [label.replace(".", "_") for label in labels],
            buckets=buckets,
            registry=None,
        )
        self._series: LRUCache[tuple[str, ...], prometheus_client.Histogram] = LRUCache(MOST_SERIES)  # by label values
        self._exported: Instrument | None = None

    def export_through(self, meter: Meter) -> None:
        self._exported = meter.create_histogram(
            self._name, self._unit, self._description, explicit_bucket_boundaries_advisory=self._buckets
        )

    def record(self, value: float, *labels: str) -> None:
        if not 0 <= value < math.inf:
            return
        try:
            series = self._series[labels]
        except KeyError:
            if len(self._series) == MOST_SERIES:
                self._scraped.remove(*self._series.popitem()[0])
            series = self._series[labels] = self._scraped.labels(*labels)
        series.observe(value)
        if self._exported:
            self._exported.record(value, dict(zip(self._labels, labels, strict=True)))

    def collect(self) -> Iterator[prometheus_client.Metric]:
        """Yields the series as the SDK would name them: with `le="1"` for `le="1.0"`, and no `_created`."""
        for family in self._scraped.collect():
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
            for sample in family.samples:
                if "le" in sample.labels:
                    sample.labels["le"] = sample.labels["le"].removesuffix(".0")
            if family.samples:
                yield family
