"""Sends what was written in one pass of the event loop at the end of that pass.

A reply's head and first event then take one system call, and the work on many streams' tokens is not broken up by a
call for each, which would leave the processor's caches cold.
"""

import asyncio
from typing import Any


class Sender:
    """One for all the connections of a loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[BatchedTransport] = []

    def send_soon(self, transport: "BatchedTransport") -> None:
        if not self._waiting:
            self._loop.call_soon(self._send)
        self._waiting.append(transport)

    def _send(self) -> None:
        waiting, self._waiting = self._waiting, []
        for transport in waiting:
            transport.flush()


class BatchedTransport(asyncio.Transport):
    def __init__(self, transport: asyncio.Transport, sender: Sender) -> None:
        self._transport, self._sender = transport, sender
        self._held = b""

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._held:
            self._sender.send_soon(self)
        self._held += data

    def flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self._transport.is_closing():
            self._transport.write(held)

    def write_eof(self) -> None:
        self.flush()
        self._transport.write_eof()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_write_buffer_size(self) -> int:
        """Without what is held, which says nothing about the client."""
        return self._transport.get_write_buffer_size()

    def pause_reading(self) -> None:
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._transport.resume_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        """Given the socket, uvicorn would ask the kernel for the addresses, which the transport has already."""
        return default if name == "socket" else self._transport.get_extra_info(name, default)
