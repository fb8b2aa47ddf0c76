"""Accepts clients, as long as that leaves the process enough file descriptors to serve them."""

import asyncio
import logging
import resource
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import ExitStack, suppress

from gateway.http.connection import ClientConnection
from gateway.http.overload import WANTED_DESCRIPTORS, most_connections

log = logging.getLogger("pacelane")

BACKLOG = 4096  # clients that may wait in the kernel, where they take no descriptor
MOST_IN_ONE_PASS = 64  # clients, so that tokens are relayed between the parts of a crowd
RETRY_SECONDS = 0.05
SILENT_SECONDS = 2  # after which a client that sends nothing makes room, if others wait to be accepted
HANDSHAKE_SECONDS = 10
TLS_HANDSHAKE = b"\x16"  # the first byte that a TLS client sends
WARNING_INTERVAL_SECONDS = 60

ProtocolFactory = Callable[[], asyncio.Protocol]


class CannotListen(Exception):
    pass


def listen(host: str, port: int) -> socket.socket:
    """Raises the limit on open files as far as is useful, and returns a listening socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        plain = socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise CannotListen(f"Cannot listen on {host} port {port}: {cause}. Choose another --host or --port.") from None
    # asyncio sets TCP_NODELAY only if the socket names its protocol. Without it, tokens would wait 40 ms for an ACK.
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, plain.detach())
    listener.setblocking(False)
    return listener


async def open_plain(new_connection: ProtocolFactory, client: socket.socket) -> None:
    """Goes on though it is cancelled. uvloop would then close the socket under a request, and not tell the protocol."""
    await asyncio.shield(asyncio.get_running_loop().connect_accepted_socket(new_connection, client))


async def open_tls(
    new_connection: ProtocolFactory, for_plain_http: ProtocolFactory, context: ssl.SSLContext, client: socket.socket
) -> None:
    """Shakes hands in the loop's own TLS. A client that begins with anything else goes to `for_plain_http`."""
    async with asyncio.timeout(HANDSHAKE_SECONDS):
        if await _peek(client) == TLS_HANDSHAKE:
            await asyncio.get_running_loop().connect_accepted_socket(new_connection, client, ssl=context)
        else:
            await open_plain(for_plain_http, client)


async def _peek(client: socket.socket) -> bytes:
    """Waits for a client's first byte, and leaves it to be read. Closes the socket on failure or cancellation."""
    loop, has_spoken = asyncio.get_running_loop(), asyncio.Event()
    with ExitStack() as on_failure:
        on_failure.enter_context(client).setblocking(False)
        loop.add_reader(client.fileno(), has_spoken.set)
        try:
            await has_spoken.wait()
        finally:
            loop.remove_reader(client.fileno())
        first = client.recv(1, socket.MSG_PEEK)
        on_failure.pop_all()
    return first


class Acceptor:
    """Accepts clients while there is room, and makes room when there is none.

    asyncio's own server accepts until no descriptor is left, and then logs each failure. uvloop's takes one client in
    each pass of the loop, so that under many streams a crowd of new ones waits for seconds.
    """

    def __init__(
        self, open_client: Callable[[socket.socket], Awaitable[None]], connections: Collection[ClientConnection]
    ) -> None:
        """`connections` is the server's live collection of those that are open."""
        self._open_client = open_client
        self._connections = connections
        self._opening: dict[asyncio.Task[None], float] = {}  # with the time at which each was accepted
        self._quiet_until = 0.0
        self._must_wait = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
        """Accepts until it is cancelled, which also ends the handshakes that are under way."""
        try:
            await self._accept_for_ever(listener)
        finally:
            for opening in self._opening:
                opening.cancel()

    async def _accept_for_ever(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            loop.add_reader(listener.fileno(), self._accept_waiting, listener)
            try:
                await self._must_wait.wait()
            finally:
                loop.remove_reader(listener.fileno())
            await asyncio.sleep(RETRY_SECONDS)
            self._must_wait.clear()

    def _accept_waiting(self, listener: socket.socket) -> None:
        """Accepts as many of the clients that wait as there is room for."""
        most = most_connections()
        if (room := most - len(self._connections) - len(self._opening)) <= 0:
            self._make_room(most)
        for _ in range(min(room, MOST_IN_ONE_PASS)):
            try:
                client, _address = listener.accept()
            except BlockingIOError:
                return
            except ConnectionError:
                continue  # it left while it waited
            except OSError as error:
                self._warn(f"cannot accept a client: {error.strerror}")
                self._must_wait.set()
                return
            opening = asyncio.create_task(self._open(client))
            self._opening[opening] = time.monotonic()
            opening.add_done_callback(self._opening.pop)

    async def _open(self, client: socket.socket) -> None:
        with suppress(OSError):  # it left, or its handshake failed or took too long
            await self._open_client(client)

    def _make_room(self, most: int) -> None:
        """Closes connections that are idle or silent, and each of the others after its reply."""
        self._warn(f"new clients wait, as the limit on open files has room for {most}. Raise `ulimit -n`")
        since = time.monotonic() - SILENT_SECONDS
        for connection in list(self._connections):
            connection.close_after_reply()
            connection.close_if_silent(since)
        for opening, accepted in self._opening.items():
            if accepted < since:
                opening.cancel()
        self._must_wait.set()

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARNING_INTERVAL_SECONDS
            log.warning("%s", message)
