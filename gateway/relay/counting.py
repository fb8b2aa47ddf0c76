"""/v1/messages/count_tokens. Counting uses no slot, so it takes no lease and never waits behind answers."""

from gateway.domain import Api, Code, Demand, Kind, Reason
from gateway.engines.faults import Fault, LaneRefusal, ReadingReply
from gateway.protocols.request import Request, Source
from gateway.relay.call import Call, Sink
from gateway.runtime.driver import Driver
from gateway.telemetry import record


async def count_tokens(driver: Driver, call: Call, request: Request, route: str, sink: Sink) -> None:
    failed: dict[str, Reason] = {}
    while True:
        lane = driver.any_able(Demand(call.record.id, route, api=Api.COUNT_TOKENS, failed=failed))
        watcher = driver.discovery.watcher_of(lane)
        entry = record.Attempt(lane.name, lane.server.engine.name, lane.model, route)
        call.record.attempts.append(entry)
        sink.headers["x-pacelane-lane"] = lane.name
        body, headers = request.for_lane(lane.model, stream=False), call.trace.start_attempt(call.headers)
        try:
            data = await watcher.connection.fetch(f"/v1/{request.api}", body, lane.timeouts.idle, headers)
            with ReadingReply():
                reply = request.read_whole(data, Source())
        except Fault as fault:
            entry.outcome = fault.summary
            if fault.kind is Kind.REFUSED:
                raise LaneRefusal(fault) from None
            code = Code.UNSUPPORTED if fault.kind is Kind.UNSUPPORTED else Code.FAILED
            failed[lane.name] = Reason(code, lane.name, fault.summary)
        else:
            entry.outcome = record.OK
            sink.end_with(reply.data)
            return
        finally:
            call.trace.end_attempt(entry)
