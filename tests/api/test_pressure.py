"""Under pressure the gateway keeps its memory, its descriptors and its other streams."""

import json

import psutil

from tests.harness import user

MB = 2**20


def resident(gateway):
    return psutil.Process(gateway.process.pid).memory_info().rss


def chat_body(content="Hi", **fields):
    return json.dumps({"model": "chat", "messages": [user(content)]} | fields).encode()


async def test_the_memory_of_large_bodies_goes_back_to_the_system(engines, serve):
    gateway = await serve({"lanes": {"a": await engines()}})
    assert (await gateway.post("/admin/explain", chat_body())).code == "model_not_found"
    before = resident(gateway)
    for size in (24 * MB, 8 * MB, 8 * MB):  # left alone, glibc keeps blocks smaller than the largest that was freed
        assert (await gateway.post("/admin/explain", b"x" * size)).code == "invalid_request"
    await gateway.status()
    assert resident(gateway) - before < 6 * MB
