"""Spans go out as real OTLP, joined to the caller's trace and passed on to the lane."""

import secrets

import pytest
import pytest_asyncio
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from gateway.simulator import Fault, Script
from tests.harness import chat_config, until
from tests.harness.collector import Collector, attributes

pytestmark = pytest.mark.asyncio(loop_scope="module")

CALLER = "00f067aa0ba902b7"


def traceparent(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{CALLER}-{flags}"}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def traced(module_rig):
    a, b = await module_rig.engine(fault=Fault("status", marker="fail")), await module_rig.engine(model="spare")
    config = chat_config(a, fallback=[b])
    config["routes"]["twice"] = {"steps": [{"name": "draft", "route": "chat"}, {"name": "review", "route": "chat"}]}
    async with Collector() as collector:
        yield a, b, collector, await module_rig.serve(config, env=collector.env | {"OTEL_SERVICE_NAME": "under-test"})


async def spans_of(collector, trace_id):
    """The server span, which ends last, and the client spans in order."""
    await until(lambda: any(span.kind == Span.SPAN_KIND_SERVER for span in collector.trace(trace_id)))
    (server,) = (span for span in collector.trace(trace_id) if span.kind == Span.SPAN_KIND_SERVER)
    return server, [span for span in collector.trace(trace_id) if span.kind == Span.SPAN_KIND_CLIENT]


async def test_a_server_span_and_a_client_span_for_each_attempt(traced):
    a, b, collector, gateway = traced
    trace_id = secrets.token_hex(16)
    reply = await gateway.chat("chat", "fail", headers=traceparent(trace_id) | {"tracestate": "vendor=1"})
    server, attempts = await spans_of(collector, trace_id)
    assert server.parent_span_id.hex() == CALLER
    assert [span.parent_span_id for span in attempts] == [server.span_id] * 2
    assert [span.status.code == Status.STATUS_CODE_ERROR for span in (server, *attempts)] == [False, True, False]
    for engine, span in zip((a, b), attempts, strict=True):
        headers = engine.requests[-1].headers
        assert (headers["traceparent"][:52], headers["tracestate"]) == (
            f"00-{trace_id}-{span.span_id.hex()}",
            "vendor=1",
        )
    expected = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "chat", "gen_ai.usage.output_tokens": 16}
    assert expected.items() <= attributes(server).items()
    assert attributes(attempts[1])["gen_ai.request.model"] == "spare"
    assert (await gateway.record(reply))["trace_id"] == trace_id
    assert collector.resource["service.name"] == "under-test"


@pytest.mark.parametrize("headers", [None, {"traceparent": "nonsense"}])
async def test_with_no_usable_parent_a_trace_starts_here(traced, headers):
    a, _, collector, gateway = traced
    trace_id = (await gateway.record(await gateway.chat("chat", headers=headers)))["trace_id"]
    server, _ = await spans_of(collector, trace_id)
    assert (server.parent_span_id, trace_id in a.requests[-1].headers["traceparent"]) == (b"", True)


async def test_a_refusal_has_a_span_with_its_code(traced):
    *_, collector, gateway = traced
    trace_id = secrets.token_hex(16)
    await gateway.chat("absent", headers=traceparent(trace_id))
    server, attempts = await spans_of(collector, trace_id)
    assert (attributes(server)["error.type"], "absent" in server.name, attempts) == ("model_not_found", False, [])


async def test_each_step_is_in_the_trace(traced):
    *_, collector, gateway = traced
    trace_id = secrets.token_hex(16)
    await gateway.chat("twice", headers=traceparent(trace_id))
    _, (draft, review) = await spans_of(collector, trace_id)
    assert draft.end_time_unix_nano <= review.start_time_unix_nano
    assert "draft" in attributes(draft).values()


async def test_a_caller_that_does_not_sample_is_obeyed(traced):
    *_, collector, gateway = traced
    quiet, later = secrets.token_hex(16), secrets.token_hex(16)
    await gateway.record(await gateway.chat("chat", headers=traceparent(quiet, "00")))
    await gateway.chat("chat", headers=traceparent(later))
    await spans_of(collector, later)
    assert collector.trace(quiet) == []


async def test_a_collector_that_hangs_delays_neither_requests_nor_stopping(module_rig):
    hung = await module_rig.engine(scripts=dict.fromkeys(("/v1/traces", "/v1/metrics"), Script([3600])))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": hung.url,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
    }
    gateway = await module_rig.serve(chat_config(await module_rig.engine()), env=env | {"NO_PROXY": "127.0.0.1"})
    await gateway.chat("chat")
    await until(lambda: hung.probes)
    for _ in range(20):
        assert (await gateway.chat("chat", max_tokens=1)).whole
    assert hung.probes[0].outcome == "running"
    gateway.process.terminate()
    assert await gateway.exited() == 0
