"""Histograms are counted once for /metrics, and once more for an exporter."""

import json

from opentelemetry.sdk.metrics.export import ConsoleMetricExporter

from gateway.telemetry.histograms import MOST_SERIES, Histogram
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.record import Record


def samples(histogram):
    return [sample for family in histogram.collect() for sample in family.samples]


def test_a_bucket_holds_what_is_at_or_under_its_bound():
    histogram = Histogram("a.wait", "s", "", ["lane"], [0.5, 1])
    for value in (0.5, 0.7, 3, -1, float("nan"), float("inf")):
        histogram.record(value, "x")
    assert [(each.name, each.labels.get("le"), each.value) for each in samples(histogram)] == [
        ("a_wait_seconds_bucket", "0.5", 1),
        ("a_wait_seconds_bucket", "1", 2),
        ("a_wait_seconds_bucket", "+Inf", 3),
        ("a_wait_seconds_count", None, 3),
        ("a_wait_seconds_sum", None, 4.2),
    ]


def test_the_oldest_series_makes_room():
    histogram = Histogram("a", "", "", ["lane"], [1])
    for pod in range(MOST_SERIES + 1):
        histogram.record(1, str(pod))
    assert {int(each.labels["lane"]) for each in samples(histogram)} == set(range(1, MOST_SERIES + 1))


def test_an_exporter_gets_the_values_too_and_the_page_shows_them_once(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "console")
    with (tmp_path / "out").open("w") as out:
        monkeypatch.setattr("gateway.telemetry.metrics.ConsoleMetricExporter", lambda: ConsoleMetricExporter(out=out))
        monkeypatch.setattr(Metrics, "_read", lambda *_: iter(()))  # there is no gateway to read gauges from
        metrics = Metrics(dict)
        metrics.add(Record("id", "chat/completions", route="chat", lane="a", seconds=2))
        page = metrics.render(name_keys=False).decode()
        metrics.close()
    (scope,) = json.loads((tmp_path / "out").read_text())["resource_metrics"][0]["scope_metrics"]
    exported = {metric["name"]: metric["data"]["data_points"] for metric in scope["metrics"]}
    (point,) = exported["gen_ai.server.request.duration"]
    assert (point["count"], point["sum"]) == (1, 2)
    assert point["attributes"] == {"route": "chat", "lane": "a", "gen_ai.operation.name": "chat", "error.type": ""}
    assert page.count("gen_ai_server_request_duration_seconds_count") == 1


def test_a_series_in_use_outlasts_pods_that_come_and_go():
    histogram = Histogram("a", "", "", ["lane"], [1])
    for pod in range(MOST_SERIES + 1):
        histogram.record(1, "busy")
        histogram.record(1, str(pod))
    counts = {each.labels["lane"]: each.value for each in samples(histogram) if each.name == "a_count"}
    assert counts["busy"] == MOST_SERIES + 1
