"""The transport that uvicorn writes to. A write never waits, so that a slow client holds no GPU."""

import asyncio
from contextlib import suppress
from typing import Any

SLICE_BYTES = 64 * 1024  # handed on at a time, since a TLS transport does not count all that it holds


class BufferedTransport(asyncio.Transport):
    """Holds what a client has not read yet, and closes without losing any of it."""

    def __init__(self, socket: asyncio.Transport) -> None:
        self.request_is_arriving = False  # set by the connection
        self.socket_is_full = False  # likewise
        self._socket = socket
        self._held = bytearray()  # empty unless the socket is full, or corked
        self._closing = False
        self._corked = False

    def cork(self) -> None:
        """Holds what is written until `uncork`, so that a reply's head and first bytes take one system call."""
        self._corked = True

    def uncork(self) -> None:
        self._corked = False
        self.flush()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._closing or self._socket.is_closing():
            return
        if self._corked:
            self._held += data
        elif self.socket_is_full or len(data) > SLICE_BYTES:
            self._held += data
            self.flush()
        else:
            self._socket.write(data)

    def flush(self) -> None:
        """Hands the socket as much as it has room for, and goes on with a `close` once nothing is left."""
        held, socket = self._held, self._socket
        while held and not self.socket_is_full and not socket.is_closing():
            socket.write(held[:SLICE_BYTES])
            del held[:SLICE_BYTES]
        if not self._closing or held or socket.is_closing():
            return
        # Closing would reset a client that is still sending, and it would see a broken pipe in place of its refusal.
        if not self.request_is_arriving:
            socket.close()
        elif socket.can_write_eof():
            with suppress(OSError):  # the client has gone
                socket.write_eof()

    def hand_over_all(self) -> None:
        """Gives the socket all that is held, whether or not it has room."""
        held, self._held = self._held, bytearray()
        if held and not self._socket.is_closing():
            self._socket.write(held)

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self.flush()

    def abort(self) -> None:
        self._held.clear()
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._closing or self._socket.is_closing()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size() + len(self._held)

    def pause_reading(self) -> None:
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._socket.resume_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        """Withholds the socket, or uvicorn would ask the kernel for addresses that the transport has already."""
        return default if name == "socket" else self._socket.get_extra_info(name, default)
