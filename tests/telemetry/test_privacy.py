"""A marker put in prompts, answers, lane errors and secrets shows in no log, span, metric, Redis value or file."""

import asyncio
import subprocess
from contextlib import closing, suppress

import pytest

from gateway.simulator import Fault, Script
from scripts.testing import require
from tests.harness import CHAT, chunk, free_port, sse, until, user
from tests.harness.collector import Collector

MARKER = "zq7confidential"


@pytest.fixture(params=["local", "redis"])
async def ledger(request, tmp_path):
    """The flags for a ledger, and every command that its Redis has been sent."""
    commands = bytearray()
    if request.param == "local":
        yield [], commands
        return
    port = free_port()

    async def connect():
        with suppress(ConnectionError):
            return await asyncio.open_connection("127.0.0.1", port)

    async def monitor():
        while data := await reader.read(2**16):
            commands.extend(data)

    command = [require("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as redis:
        try:
            reader, writer = await until(connect)
            with closing(writer):
                writer.write(b"MONITOR\r\n")
                monitoring = asyncio.create_task(monitor())
                yield ["--redis", f"redis://127.0.0.1:{port}/0"], commands
                monitoring.cancel()
        finally:
            redis.kill()


def config(a, b):
    routes = {
        "chat": {"lanes": ["a", "b"]},
        "auto": {"dispatch": {"ask": "chat", "choices": {"chat": "Anything"}, "default": "chat"}},
        "gated": {"steps": [{"name": "x", "route": "chat"}, {"route": "chat", "prompt": "{x}", "require": "^PASS"}]},
    }
    lanes = {"a": {"url": a, "api_key": f"{MARKER}-lane"}, "b": {"url": b, "api_key": f"{MARKER}-lane"}}
    return {"lanes": lanes, "routes": routes, "keys": {"ops": {"key": f"{MARKER}-key", "admin": True}}}


async def ordinary_use(gateway):
    for stream in (True, False):
        assert MARKER in (await gateway.chat("chat", MARKER, stream=stream, prompt_cache_key=MARKER)).text
        await gateway.chat("auto", MARKER, stream=stream)
        await gateway.chat("gated", MARKER, stream=stream)
        await gateway.post("/v1/responses", {"model": "chat", "input": MARKER, "stream": stream})
        await gateway.post(
            "/v1/messages", {"model": "chat", "messages": [user(MARKER)], "max_tokens": 9, "stream": stream}
        )
    await gateway.post("/v1/embeddings", {"model": "chat", "input": MARKER})
    await gateway.post("/admin/explain", {"model": "chat", "messages": [user(MARKER)]})


async def bad_requests(gateway):
    await gateway.post(CHAT, f'{{"model": "chat", "messages": [{MARKER}'.encode())
    await gateway.post(f"{CHAT}?q={MARKER}", {"model": "chat", "messages": MARKER})
    await gateway.chat(f"{MARKER} pasted in the wrong place")
    await gateway.chat("chat", f"{MARKER} " * 20_000)
    await gateway.chat("chat", throughput_floor=MARKER)
    await gateway.chat("chat", headers={"authorization": f"Bearer {MARKER}-wrong"})


async def lane_failures(gateway, lanes):
    """Whole answers come in between, so that no lane rests."""
    faults = [Fault("status", status=status, message=MARKER, times=2) for status in (400, 500)]
    faults += [Fault("error", after=1, message=MARKER, times=times) for times in (1, 2)]
    nonsense = [
        Script([f"data: {{{MARKER}\n\n".encode()]),
        Script([sse(chunk(content={"odd": MARKER}))]),
        Script([sse({"error": {"message": MARKER, "type": MARKER, "code": MARKER}})]),
    ]
    for fault, scripts in [(each, {}) for each in faults] + [(None, {CHAT: each}) for each in nonsense]:
        for lane in lanes:
            lane.fault, lane.scripts = fault, scripts
        await gateway.chat("chat", MARKER, stream=True)
        for lane in lanes:
            lane.fault, lane.scripts = None, {}
        await asyncio.gather(*(gateway.chat("chat", MARKER) for _ in range(4)))


async def test_no_text_is_kept_or_sent_anywhere(engines, ledger, serve):
    flags, commands = ledger
    lanes = [
        await engines(dialect=dialect, answer=f"{MARKER} and more", slots=1) for dialect in ("llama.cpp", "ollama")
    ]
    async with Collector() as collector:
        headers = {"authorization": f"Bearer {MARKER}-key"}
        gateway = await serve(config(*lanes), "--log-level", "debug", *flags, env=collector.env, headers=headers)
        await lane_failures(gateway, lanes)
        await ordinary_use(gateway)
        await bad_requests(gateway)
        last = await gateway.record(await gateway.chat("chat", MARKER))
        await until(lambda: collector.trace(last["trace_id"]) and (not flags or last["id"].encode() in commands))
        places = {path: (await gateway.get(path)).body for path in ("/metrics", "/admin/status")}
        gateway.process.terminate()
        await gateway.exited()
    places |= {"log": gateway.log.encode(), "otlp": b"".join(data for _, data in collector.received), "redis": commands}
    places |= {path.name: path.read_bytes() for path in gateway.state_dir.rglob("*") if path.is_file()}
    found = {
        place: data[max(at - 200, 0) : at + 50]
        for place, data in places.items()
        if (at := data.find(MARKER.encode())) >= 0
    }
    assert found == {}
