"""An event loop on virtual time: whenever nothing is ready, the clock jumps to the next timer.

An hour of waiting then costs nothing, and the machine's load has no effect on what happens. Sockets are real, but
both ends must be on this loop, since time would race ahead of another process or thread.
"""

import asyncio
import selectors
import socket
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest.mock import patch

T = TypeVar("T")

START = 1000.0  # the monotonic time at which every loop begins, so that sums round alike in every run
TURN = 1e-5  # seconds that a turn of the loop takes, so that time passes even for code that never sleeps


def run(main: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, on virtual time."""
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


class VirtualLoop(asyncio.SelectorEventLoop):
    """While it runs, and only then, `time.monotonic` and `time.time` give its time to the whole process."""

    def __init__(self) -> None:
        self._clock = _JumpingSelector()
        self._epoch = time.time() - START
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def run_forever(self) -> None:
        with self._replacing_clocks():
            super().run_forever()

    def run_in_executor(self, executor: Any, func: Callable[..., T], *args: Any) -> asyncio.Future[T]:  # type: ignore[override]
        """Does a thread's work on the spot, in no time."""
        future: asyncio.Future[T] = self.create_future()
        try:
            result = func(*args)
        except Exception as error:
            self.call_soon(_settle, future, future.set_exception, error)
        else:
            self.call_soon(_settle, future, future.set_result, result)
        return future

    @contextmanager
    def _replacing_clocks(self) -> Iterator[None]:
        real_monotonic, real_time = time.monotonic, time.time

        # A module that is imported meanwhile may keep these for good, so afterwards they tell the real time.
        def monotonic() -> float:
            return self._clock.now if self.is_running() else real_monotonic()

        def wall() -> float:
            return self._epoch + self._clock.now if self.is_running() else real_time()

        with (
            patch("aiohttp.connector.monotonic", monotonic),  # its own copy, by which pooled connections expire
            patch("time.monotonic", monotonic),
            patch("time.time", wall),
        ):
            yield


def _settle(future: asyncio.Future[Any], setter: Callable[[Any], None], value: object) -> None:
    """A turn later, so that the caller gives way to other tasks as it would for a thread."""
    if not future.cancelled():
        setter(value)


class _JumpingSelector(selectors.DefaultSelector):
    """Where a selector would wait, it moves the clock."""

    def __init__(self) -> None:
        super().__init__()
        self.now = START
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._sender = socket.create_connection(listener.getsockname())
            self._receiver, _ = listener.accept()
        self._sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.now += TURN
        ready = super().select(0)
        if ready or timeout == 0:
            return ready
        self._let_packets_arrive()
        if timeout is None:  # with no timer to jump to, only a signal or a thread can bring more work
            return super().select(None)
        if not (ready := super().select(0)):
            self.now += max(timeout - TURN, 0)
        return ready

    def close(self) -> None:
        self._sender.close()
        self._receiver.close()
        super().close()

    def _let_packets_arrive(self) -> None:
        """A busy kernel may put off loopback's packets, but keeps their order. So send one more, and wait for it."""
        self._sender.send(b".")
        self._receiver.recv(1)
