"""Metrics, from the OpenTelemetry SDK. Every label value comes from the config or the code, never from a client."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics import Histogram as SdkHistogram
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.metrics.view import DropAggregation
from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from gateway.domain import FLOOR_TOKENS, Api
from gateway.telemetry.export import direct_session, exporters, resource, sdk_enabled
from gateway.telemetry.gauges import GAUGES, Reading
from gateway.telemetry.histograms import Histogram
from gateway.telemetry.record import OK, PAUSED, Attempt, Record
from gateway.telemetry.spans import OPERATIONS

SECONDS = (0.01, 0.04, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92, 160, 320, 640, 1280)
PER_TOKEN = (0.0025, 0.005, 0.0067, 0.01, 0.0125, 0.0167, 0.02, 0.025, 0.033, 0.04, 0.05, 0.067, 0.1, 0.2, 0.5, 1)
ERROR_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1)
KEY_LABEL = "key"  # the only label that may hold a key's name, since only an admin is shown it
NOT_REFUSALS = ("client_left", "lane_failed", "lane_timeout", "step_rejected", "internal_error")

# name -> (labels, description)
COUNTERS = {
    "requests": (("route", "lane", "code"), "Requests that have ended"),
    "floors": (("route", "lane", "outcome"), "Replies to which a floor applied: kept, missed, or served below it"),
    "tokens": (("route", "lane", "kind"), "Tokens read and written"),
    "key_tokens": ((KEY_LABEL, "kind"), "Tokens that each key has used, as its quota counts them"),
    "refusals": (("route", "code", "reason"), "Requests that no lane took, with the rule behind it"),
    "dispatch_defaults": (("route", "cause"), "Requests for which a dispatch route's small model made no choice"),
    "failovers": (("route", "lane"), "Failures before the first token after which another lane was tried"),
    "continuations": (("route", "lane"), "Broken streams that were handed to this lane"),
    "starts": (("route", "outcome"), "Requests with a start target: kept or missed"),
    "judged_requests": (("route", "outcome"), "Requests with a floor or a start target: good, late, slow or failed"),
    "pauses": (("route", "lane", "cause"), "Attempts that were ended on purpose, to be resumed or restarted"),
    "restarts": (("route", "lane"), "Pauses that dropped the answer so far"),
    "paused_seconds": (("route",), "Time from pauses to their resumes"),
    "tokens_read_again": (("route", "lane"), "The price of pauses, by the lane that resumed"),
    "cache_miss_tokens": (("route", "lane", "cause"), "Prompt tokens that the fleet had read before, and read again"),
    "cache_miss_seconds": (("route", "lane", "cause"), "The estimated time of reading those tokens again"),
}

Status = Callable[[], Mapping[str, Any]]


class Metrics:
    """Counts records, and renders /metrics. `status` gives /admin/status, and may be called from any thread."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        scraped = PrometheusMetricReader(
            scope_info_enabled=False, registry=self._registry, preferred_aggregation={SdkHistogram: DropAggregation()}
        )
        exporting = [
            PeriodicExportingMetricReader(_otlp() if kind == "otlp" else ConsoleMetricExporter())
            for kind in exporters("METRICS")
        ]
        readers: list[MetricReader] = [scraped, *exporting]
        with sdk_enabled():
            self._provider = MeterProvider(readers, resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)
        meter = self._provider.get_meter("pacelane")

        def histogram(
            name: str, labels: tuple[str, ...], description: str, buckets: tuple[float, ...], unit: str = "s"
        ) -> Callable[..., None]:
            self._registry.register(made := Histogram(name, unit, description, labels, buckets))
            if exporting:
                made.export_through(meter)
            return made.record

        place = ("route", "lane")
        ending = (*place, "gen_ai.operation.name", "error.type")
        self._duration = histogram("gen_ai.server.request.duration", ending, "From arrival to the last byte", SECONDS)
        self._first = histogram("gen_ai.server.time_to_first_token", place, "From arrival, with the wait", SECONDS)
        self._per_token = histogram("gen_ai.server.time_per_output_token", place, "After the first token", PER_TOKEN)
        self._wait = histogram("pacelane.queue.wait", ("route",), "Of the requests that waited", SECONDS)
        self._error = histogram(
            "pacelane.prediction.error", ("lane",), "|achieved / predicted speed - 1|", ERROR_SHARES, unit=""
        )
        # Plain counts that the SDK reads when it collects, which costs a request next to nothing.
        self._counts: dict[str, dict[tuple[str, ...], float]] = {name: defaultdict(int) for name in COUNTERS}
        for name, (_, description) in COUNTERS.items():
            meter.create_observable_counter(f"pacelane.{name}", [partial(self._counted, name)], "", description)
        reloads = partial(self._read, lambda status: [(status["config"]["reloads"], {})])
        meter.create_observable_counter("pacelane.config.reloads", [reloads], "", "Changes of config that were applied")
        dropped = partial(self._read, lambda status: [(status["process"]["records_dropped"], {})])
        meter.create_observable_counter("pacelane.records.dropped", [dropped], "", "Records that the output lost")
        loads = partial(self._read, lambda status: [(n["loads"], {"lane": n["name"]}) for n in status["lanes"]])
        meter.create_observable_counter("pacelane.model.loads", [loads], "", "Times that the lane's model was loaded")
        for name, (description, read) in GAUGES.items():
            meter.create_observable_gauge(f"pacelane.{name}", [partial(self._read, read)], "", description)

    def add(self, record: Record) -> None:
        route, lane, counts = record.route or "", record.lane or "", self._counts
        counts["requests"][route, lane, record.error or OK] += 1
        self._duration(record.seconds, route, lane, OPERATIONS[Api(record.api)], record.error or "")
        if record.key:
            for kind, tokens in zip(("prompt", "completion"), record.used_tokens, strict=True):
                counts["key_tokens"][record.key, kind] += tokens
        if record.first_token:
            self._first(record.first_token, route, lane)
        if record.speed:
            self._per_token(1 / record.speed, route, lane)
        if record.wait_cause:
            self._wait(record.wait, route)
        self._count_floor(route, lane, record.below_floor, record.floor_kept)
        if record.start_kept is not None:
            counts["starts"][route, "kept" if record.start_kept else "missed"] += 1
        if record.good is not None:
            counts["judged_requests"][route, _verdict(record)] += 1
        if record.pauses:
            counts["paused_seconds"][route,] += record.paused
        if record.defaulted:
            counts["dispatch_defaults"][route, record.defaulted] += 1
        if record.error and record.error not in NOT_REFUSALS and (not record.attempts or record.attempts[-1].aside):
            cause = record.wait_cause or (record.reasons[0].code if record.reasons else "")
            counts["refusals"][route, record.error, str(cause)] += 1
        for attempt, following in zip(record.attempts, [*record.attempts[1:], None], strict=False):
            self._add_attempt(attempt, following)
        if len(record.attempts) > 1:
            self._count_continuations(record.attempts)

    def _add_attempt(self, attempt: Attempt, following: Attempt | None) -> None:
        counts, route, lane = self._counts, attempt.route, attempt.lane
        if not (following and following.resumes):  # a prompt counts once, however often it is paused
            prompt = attempt.own_prompt_tokens if attempt.resumes else attempt.prompt_tokens
            counts["tokens"][route, lane, "prompt"] += prompt or 0
        counts["tokens"][route, lane, "completion"] += attempt.tokens
        if attempt.speed and attempt.predicted_speed and attempt.tokens >= FLOOR_TOKENS:
            self._error(abs(attempt.speed / attempt.predicted_speed - 1), lane)
        if attempt.outcome == PAUSED:
            counts["pauses"][route, lane, attempt.pause_cause or ""] += 1
            if attempt.restarted:
                counts["restarts"][route, lane] += 1
        elif attempt.aside:
            self._count_floor(route, lane, attempt.below_floor, attempt.floor_kept)
        if attempt.resumes:
            counts["tokens_read_again"][route, lane] += attempt.read_again
        if miss := attempt.paid_miss:
            counts["cache_miss_tokens"][route, lane, miss.cause] += miss.tokens
            counts["cache_miss_seconds"][route, lane, miss.cause] += miss.seconds
        retried = following and not following.continues and (following.route, following.step) == (route, attempt.step)
        if retried and attempt.failed:
            counts["failovers"][route, lane] += 1

    def _count_continuations(self, attempts: list[Attempt]) -> None:
        """Counts each break for the first lane to write after it, whatever pauses come between."""
        broken = False
        for attempt in attempts:
            if attempt.tokens or attempt.outcome == OK:
                if broken and attempt.continues:
                    self._counts["continuations"][attempt.route, attempt.lane] += 1
                broken = False
            broken = broken or attempt.failed

    def _count_floor(self, route: str, lane: str, below: bool, kept: bool | None) -> None:
        if below or kept is not None:
            self._counts["floors"][route, lane, "below" if below else "kept" if kept else "missed"] += 1

    def render(self, name_keys: bool) -> bytes:
        """Prometheus's text format. Without `name_keys`, it leaves out every metric that is labelled by key."""
        return generate_latest(self._registry if name_keys else _WithoutKeys(self._registry))

    def close(self) -> None:
        """Blocks while the last readings are sent."""
        self._provider.shutdown()

    def _counted(self, name: str, _: CallbackOptions) -> Iterator[Observation]:
        for values, count in list(self._counts[name].items()):
            yield Observation(count, dict(zip(COUNTERS[name][0], values, strict=True)))

    def _read(self, read: Reading, _: CallbackOptions) -> Iterator[Observation]:
        return (Observation(float(value), labels) for value, labels in read(self._status()) if value is not None)


class _WithoutKeys(Collector):
    def __init__(self, source: Collector) -> None:
        self._source = source

    def collect(self) -> Iterator[Metric]:
        for family in self._source.collect():
            if not any(KEY_LABEL in sample.labels for sample in family.samples):
                yield family


def _verdict(record: Record) -> str:
    if record.good:
        return "good"
    if record.let_down:
        return "failed"
    return "late" if record.start_kept is False else "slow"


def _otlp() -> Any:
    from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter

    return OTLPMetricExporter(session=direct_session())
