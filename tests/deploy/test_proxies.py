"""The shipped proxy configs keep /metrics from clients, however it is spelt, and pass a job's largest file."""

import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from gateway.jobs.nouns import MAX_FILE_BYTES
from tests.deploy.test_rolling_restart import haproxy, nginx, start_proxy
from tests.harness import jobs, until

SPELLINGS = [
    "/metrics", "/metrics/", "//metrics", "///metrics//", "/metrics?a=1", "/metrics?%zz", "/%6detrics", "/%2Fmetrics",
    "/metrics%2f", "/metrics#a", "/%6detrics#%zz", "http://localhost/metrics",
    "http://localhost//%6Detrics/",
]  # fmt: skip


async def status_of(url, target, version):
    """Over a bare socket, since an HTTP client would tidy the target."""
    reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
    writer.write(f"GET {target} HTTP/{version}\r\nhost: localhost\r\nconnection: close\r\n\r\n".encode())
    reply = await reader.read()
    writer.close()
    return int(reply.split()[1])


@pytest.mark.parametrize(("command", "file"), [(nginx, "nginx.conf"), (haproxy, "haproxy.cfg")])
async def test_metrics_are_closed(engines, front, processes, command, file):
    gateway = await front(await engines())
    async with await start_proxy(processes, command, file, [gateway] * 3) as proxy:
        for target in SPELLINGS:
            assert 200 in [await status_of(gateway.url, target, version) for version in ("1.0", "1.1")], target
            for version in ("1.0", "1.1"):
                assert await status_of(proxy.url, target, version) in (400, 404), (target, version)
        assert (await proxy.get("/v1/models?about=/metrics")).status == 200
        assert (await proxy.chat("chat")).whole


@pytest.mark.parametrize(("command", "file"), [(nginx, "nginx.conf"), (haproxy, "haproxy.cfg")])
async def test_the_largest_upload_is_passed_on_as_it_comes(processes, command, file):
    piece, size, received = b"x" * 2**20, MAX_FILE_BYTES + len(jobs.form(b"")), 0

    async def replica(request):
        nonlocal received
        async for data in request.content.iter_any():
            received += len(data)
        return web.Response()

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", replica)
    async with Server(app) as server, await start_proxy(processes, command, file, [server] * 3) as proxy:
        reader, writer = await asyncio.open_connection("127.0.0.1", proxy.url.rpartition(":")[2])
        writer.write(f"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-length: {size}\r\n\r\n".encode())
        for _ in range(size // len(piece)):
            writer.write(piece)
            await writer.drain()
        await until(lambda: received > size / 2)
        writer.write(piece[: size % len(piece)])
        assert (await reader.readline()).split()[1] == b"200"
        writer.close()
    assert received == size
