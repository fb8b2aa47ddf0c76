"""The loop that the gateway serves on: uvloop, with asyncio's clock, timers and look-ups."""

import asyncio
import ipaddress
import os
import socket
import time
from collections.abc import Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

import uvloop

# Seconds by which libuv may ring early: its clock may be 1 ms old and is cut to whole ms, and delays are rounded.
TIMER_ERROR = 0.0025
STANDARD_ERROR = 2  # the last of the standard descriptors


def run(main: Coroutine[Any, Any, None]) -> None:
    _fill_standard_descriptors()
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        runner.run(main)


def _fill_standard_descriptors() -> None:
    """If one was closed at the start, a socket would get its number, and libuv aborts on closing such a socket."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        pass
    os.close(descriptor)


def _new_loop() -> asyncio.AbstractEventLoop:
    """Returns uvloop, unless a program that embeds the command chose another, say for virtual time."""
    chosen = asyncio.new_event_loop()
    if type(chosen) is not asyncio.SelectorEventLoop:
        return chosen
    chosen.close()
    return Loop()


class Loop(uvloop.Loop):
    def time(self) -> float:
        """Deadlines are reckoned by `time.monotonic`. uvloop's own time stands still for a whole pass."""
        return time.monotonic()

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        """Sets a timer that never rings early, or whoever waits for a deadline would spin until it comes.

        A handle's `when` is libuv's and only rough, so a timer's owner keeps the deadline itself.
        """
        return super().call_later(delay + TIMER_ERROR, callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return super().call_later(when - time.monotonic() + TIMER_ERROR, callback, *args, context=context)

    async def getaddrinfo(self, host: Any, port: Any, **options: int) -> Any:
        """Looks a name up in a thread. libuv does two at a time, so two that hang would cut off every named lane."""
        look_up = partial(socket.getaddrinfo, host, port, **options)
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return await self.run_in_executor(None, look_up)
        return look_up()  # uvloop asks before each connection, and an address must not wait behind names
