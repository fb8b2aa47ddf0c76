"""Under pressure the gateway keeps its memory, its descriptors and its other streams."""

import asyncio
import gzip
import json
import resource
from collections import Counter
from contextlib import ExitStack, closing

import psutil
import pytest

from gateway.simulator import Curve, Fault, Script
from tests.harness import CHAT, chat_config, chunk, leave, sse, until, user

MB = 2**20


def resident(gateway):
    return psutil.Process(gateway.process.pid).memory_info().rss


async def until_resident_under(gateway, size):
    """Sends nothing meanwhile, so the cycle collector has no cause to run."""
    await until(lambda: resident(gateway) < size, timeout=5, describe=lambda: f"{resident(gateway) - size} bytes over")


def chat_body(content="Hi", **fields):
    return json.dumps({"model": "chat", "messages": [user(content)]} | fields).encode()


async def test_the_memory_of_large_bodies_goes_back_to_the_system(engines, serve):
    gateway = await serve({"lanes": {"a": await engines()}})
    assert (await gateway.post("/admin/explain", chat_body())).code == "model_not_found"
    before = resident(gateway)
    for size in (24 * MB, 8 * MB, 8 * MB):  # left alone, glibc keeps blocks smaller than the largest that was freed
        assert (await gateway.post("/admin/explain", b"x" * size)).code == "invalid_request"
    await until_resident_under(gateway, before + 6 * MB)


async def answering(engines, **settings):
    """An engine that spends no time on a prompt."""
    answer = Script([sse(chunk(content="Hi"), chunk("stop"), "[DONE]")])
    return await engines(dialect="openai", scripts={CHAT: answer}, **settings)


async def assert_bodies_are_freed(gateway, send):
    body = chat_body("The party shall pay. " * 200_000)
    before = resident(gateway)
    for _ in range(4):
        await send(body)
    await until_resident_under(gateway, before + len(body) // 2)


@pytest.mark.parametrize(
    ("code", "headers", "spoil"),
    [
        ("context_length_exceeded", {}, bytes),
        ("invalid_request", {"x-pacelane-floor": "fast"}, bytes),
        ("invalid_request", {}, lambda body: body[:-1]),
        ("invalid_request", {}, lambda body: body + b"[" * 200),
        ("invalid_request", {"content-encoding": "gzip"}, lambda body: gzip.compress(body)[:-4]),
        ("model_not_found", {}, lambda body: body.replace(b'"chat"', b'"other"')),
    ],
    ids=["context", "floor", "json", "nesting", "gzip", "model"],
)
async def test_a_refused_body_is_freed_at_once(engines, front, code, headers, spoil):
    gateway = await front({"url": await engines(), "context": 4096})

    async def send(body):
        assert (await gateway.post(CHAT, spoil(body), headers)).code == code
        await gateway.post("/admin/explain", spoil(body), headers)

    await assert_bodies_are_freed(gateway, send)


@pytest.mark.parametrize("leaves", [False, True], ids=["times out", "leaves"])
async def test_a_body_that_waited_in_vain_is_freed_at_once(engines, front, leaves):
    lane = {"url": await engines(dialect="openai"), "slots": 1}
    gateway = await front(lane, max_wait=60 if leaves else 0.05)

    async def send(body):
        request = asyncio.create_task(gateway.post(CHAT, body))
        if leaves:
            await gateway.until_queued(1)
            await leave(request)
        else:
            assert (await request).code == "queue_timeout"

    async with gateway.running("chat", "[[tokens=4000]]"):
        await assert_bodies_are_freed(gateway, send)


@pytest.mark.parametrize("spare", [False, True], ids=["fails", "fails over"])
@pytest.mark.parametrize("kind", ["status", "cut", "error", "hang"])
async def test_a_body_is_freed_at_once_after_a_lane_has_failed(engines, front, kind, spare):
    failing = await engines(dialect="openai", context=10**7, curve=Curve({1: 1000}, prefill=10**9))
    fallback = [await answering(engines)] if spare else []
    lane = {"url": failing, "timeouts": {"first_token": 0.3 if kind == "hang" else 60}}
    gateway = await front(lane, fallback=fallback)
    failing.fault = Fault(kind, after=0)
    body = chat_body("The party shall pay. " * 400_000)
    before = resident(gateway)
    reply = await gateway.post(CHAT, body)
    assert (reply.whole, len((await gateway.record(reply))["attempts"])) == (spare, 1 + spare), reply
    await until_resident_under(gateway, before + len(body) // 2)


def in_a_field(value):
    return chat_body(response_format={"type": "text", "other": value})


@pytest.mark.parametrize(
    ("value", "limit"),
    [
        (lambda: [1] * 3_000_000, "2,900,000 numbers"),
        (lambda: [[]] * 1_100_000, "1,000,000 arrays"),
        (lambda: dict.fromkeys(range(100_001)), "100000 fields"),
    ],
    ids=["values", "containers", "fields"],
)
async def test_a_body_of_too_many_parts_is_refused(engines, front, value, limit):
    gateway = await front(await answering(engines))
    reply = await gateway.post(CHAT, in_a_field(value()))
    assert (reply.code, limit in reply.error["message"]) == ("invalid_request", True)
    assert (await gateway.post(CHAT, in_a_field(json.dumps(value())))).whole  # text is one value


async def test_a_body_of_very_many_parts_is_served(engines, front):
    gateway = await front(await answering(engines))
    for value in ([12345] * 2_900_000, [[]] * 1_000_000):
        assert (await gateway.post(CHAT, in_a_field(value))).whole


async def test_what_a_body_takes_once_parsed_counts_as_held(engines, front):
    lane = {"url": await engines(dialect="openai"), "slots": 1}
    gateway = await front(lane, limits={"max_body_bytes": MB, "max_held_bytes": MB}, max_wait=0.05)
    body = in_a_field([{}] * 50_000)  # a fifth of the limit as bytes, and several times it as objects
    async with gateway.running("chat", "[[tokens=4000]]"):
        assert (await gateway.post(CHAT, body)).code == "queue_full"
    await gateway.until_status(lambda now: now["process"]["held"] == 0)
    assert (await gateway.post(CHAT, body)).status == 200  # alone, any legal body is let in


@pytest.mark.parametrize("shape", ["messages", "gzip"])
async def test_a_large_body_is_read_off_the_loop(engines, front, shape):
    gateway = await front(await answering(engines))
    if shape == "messages":
        request = chat_body(model="other", messages=[user([{"type": "text", "text": "hi"}])] * 100_000), {}
    else:
        request = gzip.compress(b"") * 200_000 + gzip.compress(chat_body(model="other")), {"content-encoding": "gzip"}
    process = psutil.Process(gateway.process.pid)

    def processor_seconds():
        [loop] = [thread for thread in process.threads() if thread.id == process.pid]
        return loop.user_time + loop.system_time, sum(process.cpu_times()[:2])

    loop_before, all_before = processor_seconds()
    assert (await gateway.post(CHAT, *request)).code == "model_not_found"
    loop_after, all_after = processor_seconds()
    assert loop_after - loop_before < (all_after - all_before) / 2


async def test_more_clients_than_descriptors_are_all_served(engines, serve):
    gateway = await serve(chat_config({"url": await answering(engines), "slots": 100}))
    psutil.Process(gateway.process.pid).rlimit(resource.RLIMIT_NOFILE, (128, 128))

    async def ask_and_stay():
        """An idle connection must give way to those that wait."""
        reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        stack.enter_context(closing(writer))
        body = chat_body()
        writer.write(b"POST %b HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (CHAT.encode(), len(body), body))
        return (await reader.readline()).split()[1]

    with ExitStack() as stack:
        async with asyncio.timeout(30):
            assert Counter(await asyncio.gather(*(ask_and_stay() for _ in range(300)))) == {b"200": 300}
    assert "Too many open files" not in gateway.log
