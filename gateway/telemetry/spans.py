"""A server span for each request and a client span for each attempt, with the GenAI attribute names."""

import re
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateway.domain import Api
from gateway.telemetry.export import direct_session, exporters, resource
from gateway.telemetry.record import Attempt, Record

TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
OPERATIONS = {
    Api.CHAT: "chat", Api.RESPONSES: "chat", Api.MESSAGES: "chat", Api.COMPLETIONS: "text_completion",
    Api.EMBEDDINGS: "embeddings", Api.RERANK: "rerank", Api.COUNT_TOKENS: "count_tokens", Api.INFILL: "text_completion",
    Api.TRANSCRIPTIONS: "transcription", Api.TRANSLATIONS: "translation", Api.SPEECH: "speech",
}  # fmt: skip
_propagator = TraceContextTextMapPropagator()


class Trace:
    """With no exporter there are no spans, and the client's trace passes through to the lane."""

    def __init__(self, record: Record, headers: Mapping[str, str]) -> None:
        self._context: dict[str, str] = {}
        if "traceparent" in headers and (match := TRACEPARENT.fullmatch(headers["traceparent"])):
            self._context, record.trace_id = {"traceparent": match[0]}, match[1]

    def start_attempt(self, headers: dict[str, str]) -> dict[str, str]:
        """Returns the headers for the lane."""
        return headers | self._context if self._context else headers

    def end_attempt(self, attempt: Attempt) -> None:
        pass

    def end(self) -> None:
        pass


class ExportedTrace(Trace):
    def __init__(self, record: Record, headers: Mapping[str, str], tracer: trace.Tracer) -> None:
        self._record = record
        self._tracer = tracer
        self._operation = OPERATIONS[Api(record.api)]
        self._span = tracer.start_span(f"POST /v1/{record.api}", _propagator.extract(headers), SpanKind.SERVER)
        record.trace_id = trace.format_trace_id(self._span.get_span_context().trace_id)

    def start_attempt(self, headers: dict[str, str]) -> dict[str, str]:
        self._attempt = self._tracer.start_span(self._operation, trace.set_span_in_context(self._span), SpanKind.CLIENT)
        headers = dict(headers)
        _propagator.inject(headers, trace.set_span_in_context(self._attempt))
        return headers

    def end_attempt(self, attempt: Attempt) -> None:
        self._attempt.update_name(f"{self._operation} {attempt.model}")
        self._end(self._attempt, attempt.outcome if attempt.failed else None, {
            "gen_ai.provider.name": attempt.engine,
            "gen_ai.request.model": attempt.model,
            "gen_ai.usage.input_tokens": attempt.prompt_tokens,
            "gen_ai.usage.output_tokens": attempt.tokens,
            "error.type": "lane_failed" if attempt.failed else None,
            "pacelane.lane": attempt.lane,
            "pacelane.route": attempt.route,
            "pacelane.step": attempt.step,
            "pacelane.continues": attempt.continues,
            "pacelane.resumes": attempt.resumes,
            "pacelane.pause_cause": attempt.pause_cause,
            "pacelane.paused_for": attempt.paused_for,
            "pacelane.restarted": attempt.restarted or None,
            "pacelane.why_not_resumed": attempt.why_not_resumed,
            "pacelane.read_again": attempt.read_again if attempt.resumes else None,
            "pacelane.wait": attempt.wait,
            "pacelane.floor": attempt.floor,
            "pacelane.predicted_speed": attempt.predicted_speed,
            "pacelane.speed": attempt.speed,
        })  # fmt: skip

    def end(self) -> None:
        record = self._record
        self._end(self._span, record.error if record.status >= 500 else None, {
            "http.request.method": "POST",
            "http.route": f"/v1/{record.api}",
            "http.response.status_code": record.status,
            "gen_ai.request.model": record.route,
            "gen_ai.response.model": record.model,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
            "error.type": record.error,
            "pacelane.request_id": record.id,
            "pacelane.key": record.key,
            "pacelane.route": record.route,
            "pacelane.chosen": record.chosen,
            "pacelane.lane": record.lane,
            "pacelane.wait": record.wait,
            "pacelane.wait_cause": record.wait_cause and str(record.wait_cause),
            "pacelane.floor": record.floor,
            "pacelane.floor_kept": record.floor_kept,
            "pacelane.start_within": record.start_within,
            "pacelane.start_kept": record.start_kept,
            "pacelane.good": record.good,
            "pacelane.pauses": record.pauses,
        })  # fmt: skip

    def _end(self, span: trace.Span, error: str | None, attributes: dict[str, str | float | None]) -> None:
        span.set_attribute("gen_ai.operation.name", self._operation)
        span.set_attributes({name: value for name, value in attributes.items() if value is not None})
        if error:
            span.set_status(StatusCode.ERROR, error)
        span.end()


class Spans:
    def __init__(self) -> None:
        kinds = exporters("TRACES")
        self._provider = TracerProvider(resource=resource(), shutdown_on_exit=False) if kinds else None
        self._tracer = self._provider and self._provider.get_tracer("pacelane")
        if self._provider and "otlp" in kinds:
            from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(session=direct_session())))
        if self._provider and "console" in kinds:
            self._provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter()))

    def begin(self, record: Record, headers: Mapping[str, str]) -> Trace:
        return ExportedTrace(record, headers, self._tracer) if self._tracer else Trace(record, headers)

    def close(self) -> None:
        """Blocks while the last spans are sent."""
        if self._provider:
            self._provider.shutdown()
