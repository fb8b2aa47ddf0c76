"""Accepts clients, as long as that leaves the process enough file descriptors to serve them."""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from gateway.http.connection import ClientConnection
from gateway.http.overload import WANTED_DESCRIPTORS, most_connections

log = logging.getLogger("pacelane")

BACKLOG = 4096  # clients that may wait in the kernel, where they take no descriptor
MOST_IN_ONE_PASS = 64  # clients, so that tokens are relayed between the parts of a crowd
RETRY_SECONDS = 0.05
WARNING_INTERVAL_SECONDS = 60


class CannotListen(Exception):
    pass


def listen(host: str, port: int) -> socket.socket:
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


class Acceptor:
    """In place of the loop's own. asyncio's accepts until no descriptor is left, and then logs each failure. uvloop's
    takes one client in each pass of the loop, so that under many streams a crowd of new ones waits for seconds."""

    def __init__(
        self, new_connection: Callable[[], asyncio.Protocol], connections: Collection[ClientConnection]
    ) -> None:
        """`connections` is the server's live collection of those that are open."""
        self._new_connection = new_connection
        self._connections = connections
        self._opening: set[asyncio.Task[object]] = set()
        self._quiet_until = 0.0
        self._must_wait = asyncio.Event()

    async def run(self, listener: socket.socket) -> None:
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
        """Called whenever a client waits."""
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
            self._open(client)

    def _open(self, client: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        opening = loop.create_task(loop.connect_accepted_socket(self._new_connection, client))
        self._opening.add(opening)
        opening.add_done_callback(self._opening.discard)

    def _make_room(self, most: int) -> None:
        self._warn(f"new clients wait, as the limit on open files has room for {most}. Raise `ulimit -n`")
        for connection in list(self._connections):
            connection.close_after_reply()
        self._must_wait.set()

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + WARNING_INTERVAL_SECONDS
            log.warning("%s", message)
