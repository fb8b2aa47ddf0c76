"""An OTLP collector on loopback."""

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


def attributes(thing):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in thing.attributes}


class Collector:
    def __init__(self):
        self.received = []  # (path, bytes)
        self.spans = []
        self.resource = {}
        app = web.Application()
        app.router.add_post("/v1/{signal}", self._receive)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def __aenter__(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        endpoint = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "20", "NO_PROXY": "127.0.0.1"}
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    def trace(self, trace_id):
        return sorted(
            (span for span in self.spans if span.trace_id.hex() == trace_id), key=lambda span: span.start_time_unix_nano
        )

    async def _receive(self, request):
        data = await request.read()
        self.received.append((request.path, data))
        if request.path == "/v1/traces":
            for batch in ExportTraceServiceRequest.FromString(data).resource_spans:
                self.resource = attributes(batch.resource)
                self.spans += [span for scope in batch.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")
