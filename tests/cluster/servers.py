"""A real Redis on loopback, and a network path to it that can be slowed or cut."""

import asyncio
import os
import signal
from contextlib import suppress

from redis.asyncio import Redis

from scripts.testing import require
from tests.deploy.processes import Processes
from tests.harness import free_port


class RedisServer(Processes):
    def __init__(self, directory):
        super().__init__(directory)
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.process = None

    async def up(self, *arguments):
        address = "--bind", "127.0.0.1", "--port", self.port
        program = os.environ.get("TEST_REDIS_SERVER") or require("redis-server")  # such as a valkey-server
        self.process = self.start(program, *address, "--save", "", *arguments)
        await self.process.listening(self.port)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def client(self):
        return Redis.from_url(self.url, decode_responses=True)

    async def send(self, *command):
        async with self.client() as client:
            return await client.execute_command(*command)

    async def contents(self):
        """Every key, with its value."""
        readers = {"hash": ["HGETALL"], "list": ["LRANGE", 0, -1], "zset": ["ZRANGE", 0, -1]}
        contents = {}
        for key in await self.send("KEYS", "*"):
            verb, *rest = readers[await self.send("TYPE", key)]
            contents[key] = await self.send(verb, key, *rest)
        return contents


class Path:
    """Relays to a port. Every byte on the way there waits `delay` seconds, and while `cut`, none arrives."""

    def __init__(self, port):
        self.delay, self.cut = 0, False
        self._port = port
        self._pumps = []

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}/0"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        for pump in self._pumps:
            pump.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)

    async def _accept(self, near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._port)
        self._pumps += [asyncio.create_task(self._pump(near_reader, far_writer, outward=True))]
        self._pumps += [asyncio.create_task(self._pump(far_reader, near_writer, outward=False))]

    async def _pump(self, reader, writer, outward):
        try:
            with suppress(OSError):
                while data := await reader.read(2**16):
                    await asyncio.sleep(self.delay * outward)
                    if not self.cut:
                        writer.write(data)
        finally:
            writer.close()
