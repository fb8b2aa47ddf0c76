"""A real Redis in step with the virtual clock.

Replicas reach it through a relay on their own loop. The relay blocks that loop until Redis has done what it was sent,
so no virtual time passes meanwhile, and it tells Redis's clients and scripts the virtual time.
"""

import asyncio
import socket
import time
from contextlib import ExitStack, asynccontextmanager, suppress

from scripts.testing import require
from tests.deploy.processes import Processes

READ_BYTES = 16 * 1024  # the least that Redis takes from a connection in one turn of its loop
PATIENCE = 30  # real seconds
# Large hashes would be listed in an order that differs from run to run.
SETTINGS = ("--save", "", "--hash-max-listpack-entries", 10**6, "--hash-max-listpack-value", 10**7)
# Goes before each script. The relay adds the time to the script's arguments.
VIRTUAL_TIME = b"""
local real, micros = redis, table.remove(ARGV)
local virtual = {table.remove(ARGV), micros}
local function call(name, ...) if name == 'TIME' then return virtual end return real.call(name, ...) end
local redis = setmetatable({call = call}, {__index = real})
"""


@asynccontextmanager
async def redis_in_step(directory, delay):
    """Yields its URL. A round trip takes `delay` seconds."""
    with Processes(directory) as processes, ExitStack() as sockets:
        path = directory / "redis.sock"
        processes.start(require("redis-server"), *SETTINGS, "--port", 0, "--unixsocket", path)
        relay = Relay(str(path), delay, sockets)
        async with await asyncio.start_server(relay.serve, "127.0.0.1", 0) as server:
            try:
                yield f"redis://127.0.0.1:{server.sockets[0].getsockname()[1]}/0"
            finally:
                await relay.close()


class Relay:
    def __init__(self, path, delay, sockets):
        self._path, self._delay, self._sockets = path, delay, sockets
        self._epoch = round(time.time() - time.monotonic())  # whole seconds, so that times round alike in every run
        self._writers = {}  # by the socket to Redis
        self._tasks = []
        self._control = self._connect()

    async def serve(self, reader, writer):
        upstream = self._connect()
        self._writers[upstream] = writer
        self._tasks.append(asyncio.current_task())
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    command = await _read_command(reader)
                    await asyncio.sleep(self._delay)
                    self._run(upstream, self._on_virtual_time(command))
        finally:
            del self._writers[upstream]
            upstream.close()
            writer.close()

    async def close(self):
        for writer in self._writers.values():
            writer.close()
        await asyncio.gather(*self._tasks)

    def _connect(self):
        """Waits in real time for a Redis that is still starting."""
        for _ in range(PATIENCE * 100):
            connection = self._sockets.enter_context(socket.socket(socket.AF_UNIX))
            if connection.connect_ex(self._path) == 0:
                return connection
            connection.close()
            time.sleep(0.01)
        raise TimeoutError("Redis has not started")

    def _on_virtual_time(self, command):
        now = [b"%d" % part for part in divmod(self._epoch * 10**6 + round(time.monotonic() * 1e6), 10**6)]
        match [word.upper() for word in command[:2]]:
            case [b"TIME"]:
                return [b"EVAL", b"return ARGV", b"0", *now]
            case [b"SCRIPT", b"LOAD"]:
                return [*command[:2], VIRTUAL_TIME + command[2]]
            case [b"EVALSHA", _]:
                return [*command, *now]
        return command

    def _run(self, upstream, command):
        """Passes on the reply, and whatever the command has published."""
        data = b"*%d\r\n" % len(command) + b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in command)
        upstream.sendall(data)
        # Redis has one thread, which in each turn reads from every connection and then writes to every one. So a PING
        # that it answers in a later turn than it read the command's end comes after all that the command caused.
        for _ in range(2 + len(data) // READ_BYTES):
            self._control.sendall(b"PING\r\n")
            assert self._control.recv(7, socket.MSG_WAITALL) == b"+PONG\r\n"
        for source, writer in self._writers.items():
            with suppress(BlockingIOError):
                while received := source.recv(2**16, socket.MSG_DONTWAIT):
                    writer.write(received)


async def _read_command(reader):
    words = []
    for _ in range(int((await reader.readuntil(b"\r\n"))[1:])):
        size = int((await reader.readuntil(b"\r\n"))[1:])
        words.append((await reader.readexactly(size + 2))[:-2])
    return words
