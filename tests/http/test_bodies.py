"""Large, compressed, deep and stalled bodies are served or refused quickly, in bounded memory."""

import asyncio
import gzip
import json
import zlib
from contextlib import closing, suppress

import psutil
import pytest

from gateway.simulator import Script
from tests.harness import CHAT, chunk, leave, sse, user

GZIP = {"content-encoding": "gzip"}


def body(content="Hi"):
    return json.dumps({"model": "chat", "messages": [user(content)]}).encode()


async def raw(gateway, framing, data):
    """The status and first bytes of the reply to a request that stops after `data`."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    with closing(writer):
        writer.write(f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\n{framing}\r\n\r\n".encode() + data)
        async with asyncio.timeout(30):
            return int((await reader.readline()).split()[1])


async def test_gzip_is_unpacked_for_the_lane(engines, front):
    engine = await engines()
    gateway = await front(engine)
    for packed in (gzip.compress(body()), gzip.compress(body()[:9]) + gzip.compress(body()[9:])):
        assert (await gateway.post(CHAT, packed, GZIP)).whole
    assert "content-encoding" not in engine.requests[0].headers


async def test_a_damaged_or_unknown_encoding_is_named(engines, front):
    gateway = await front(await engines())
    for data, encoding in [(body(), "gzip"), (gzip.compress(body())[:-6], "gzip"), (body(), "br")]:
        reply = await gateway.post(CHAT, data, {"content-encoding": encoding})
        assert (reply.status in (400, 415), "gzip" in reply.error["message"]) == (True, True), reply


async def test_the_size_limit_is_exact_and_counts_after_decompression(engines, front):
    gateway = await front(await engines(), limits={"max_body_bytes": 1000})
    for pack, headers in [(bytes, None), (gzip.compress, GZIP)]:
        assert (await gateway.post(CHAT, pack(body().ljust(1000)), headers)).whole
        reply = await gateway.post(CHAT, pack(body().ljust(1001)), headers)
        assert (reply.status, reply.code, "1000" in reply.error["message"].replace(",", "")) == (
            413,
            "request_too_large",
            True,
        )


async def test_too_much_is_refused_without_waiting_for_the_rest(engines, front):
    gateway = await front(await engines(), limits={"max_body_bytes": 1000}, timeouts={"upload": 600})
    assert await raw(gateway, "content-length: 1000000000", b"{") == 413
    assert await raw(gateway, "transfer-encoding: chunked", (b"400\r\n" + b" " * 1024 + b"\r\n") * 2) == 413


async def test_a_small_body_that_unpacks_to_a_huge_one_is_never_unpacked(engines, front):
    gateway = await front(await engines(), limits={"max_body_bytes": 2**20})
    packer = zlib.compressobj(wbits=31, strategy=zlib.Z_RLE)
    packed = b"".join(packer.compress(bytes(2**20)) for _ in range(200)) + packer.flush()
    process = psutil.Process(gateway.process.pid)
    peak = before = process.memory_info().rss
    request = asyncio.create_task(gateway.post(CHAT, packed, GZIP))
    while not (await asyncio.wait([request], timeout=0.002))[0]:
        peak = max(peak, process.memory_info().rss)
    assert (request.result().code, peak - before < 50 * 2**20) == ("request_too_large", True)


@pytest.mark.parametrize("depth", [900, 100_000])
async def test_deep_nesting_is_refused_wherever_it_is(engines, front, depth):
    engine = await engines()
    gateway = await front(engine)
    nest = b"[" * depth + b"]" * depth
    for data in (nest, body().replace(b'"Hi"', nest), body()[:-1] + b', "other": ' + nest + b"}"):
        assert (await gateway.post(CHAT, data)).code == "invalid_request"
    assert engine.requests == []
    assert (await gateway.post(CHAT, body('\\"[{' * 1000))).whole  # brackets in text are not nesting


async def test_a_stalled_upload_is_refused_and_holds_no_lane(engines, front):
    gateway = await front(await engines(slots=1), timeouts={"upload": 0.3})
    stalled = asyncio.create_task(raw(gateway, "content-length: 100", b'{"model": "chat"'))
    assert (await gateway.chat("chat")).whole
    assert await stalled == 408


async def test_endless_headers_are_refused(engines, front):
    gateway = await front(await engines())
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    with closing(writer):
        writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nx-long: " + b"x" * 70_000)
        async with asyncio.timeout(30):
            assert b" 400 " in await reader.readline()


async def test_an_abandoned_upload_leaves_nothing_held(engines, front):
    gateway = await front(await engines(), timeouts={"upload": 600})
    upload = asyncio.create_task(raw(gateway, "content-length: 1000", b" " * 500))
    await gateway.until_status(lambda now: now["process"]["held"] == 500)
    await leave(upload)
    await gateway.until_status(lambda now: now["process"]["held"] == now["process"]["requests"] == 0)


def image(size):
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * size}}


@pytest.mark.parametrize(
    "messages",
    [
        lambda size: [user("word " * (size // 5))],
        lambda size: [user("word " * 80)] * (size // 400),
        lambda size: [user([image(100_000)] * (size // 100_000))],
    ],
    ids=["one text", "many messages", "images"],
)
async def test_ten_times_the_prompt_costs_about_ten_times_as_much(engines, front, messages):
    answer = Script([sse(chunk(content="Hi"), chunk("stop"), "[DONE]")])
    gateway = await front(await engines(dialect="openai", scripts={CHAT: answer}))
    process = psutil.Process(gateway.process.pid)

    async def processor_seconds(size, times):
        data = json.dumps({"model": "chat", "messages": messages(size)}).encode()
        before = sum(process.cpu_times()[:2])
        for _ in range(times):
            assert (await gateway.post(CHAT, data)).whole
        return sum(process.cpu_times()[:2]) - before

    # The same bytes in all. The constant covers the coarse tick of the process clock.
    assert await processor_seconds(4_000_000, 2) < 3 * await processor_seconds(400_000, 20) + 0.1


async def test_a_client_that_keeps_asking_and_never_reads_is_dropped(engines, front):
    gateway = await front(await engines())
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(b"GET /ui HTTP/1.1\r\nhost: localhost\r\n\r\n" * 500)
    answered = b""
    with suppress(ConnectionError):
        answered = await reader.read()
    writer.close()
    assert answered.count(b"HTTP/1.1 200") < 100
    assert (await gateway.chat("chat")).whole
