"""The whole gateway as a task of the test's own loop, so that it can run on the virtual clock."""

import asyncio
import gc
import logging
import signal
import sys
from contextlib import ExitStack, asynccontextmanager

from gateway.config.reload import Source
from gateway.http.server import Options, serve
from tests.harness.process import Gateway, Rig
from tests.harness.shared import admin_headers, until_lanes_are_up


class InProcessGateway(Gateway):
    """Takes no flags or variables, and logs no request records. Signals reach it, so a loop can have only one."""

    _task = None

    async def start(self, *flags, env=None):
        assert not flags and not env, "flags and variables need a process"
        self._undo = ExitStack()
        self._capture_log()
        self._undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        self._undo.callback(gc.set_threshold, *gc.get_threshold())
        self._undo.callback(gc.unfreeze)
        ready = asyncio.get_running_loop().create_future()
        options = Options(port=self.port, state_dir=self.state_dir, records=False)
        self._task = asyncio.create_task(serve(Source(self.config_path), options, ready.set_result))
        await asyncio.wait([ready, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()

    def send_signal(self, number):
        assert not self._task.done(), f"the gateway exited:\n{self.log}"
        signal.raise_signal(number)

    async def stop(self):
        await self.close()
        await self.end()

    async def end(self):
        """It can then be started again."""
        if self._task is None:
            return
        with self._undo:
            if not self._task.done():
                self.send_signal(signal.SIGTERM)
                self.send_signal(signal.SIGTERM)  # the second ends the requests that still run
            await self._task

    def _capture_log(self):
        handler, root, own = logging.FileHandler(self.log_path), logging.getLogger(), logging.getLogger("pacelane")
        root.addHandler(handler)
        self._undo.callback(handler.close)
        self._undo.callback(root.removeHandler, handler)
        self._undo.callback(own.setLevel, own.level)
        own.setLevel(logging.INFO)


class InProcessRig(Rig):
    gateway_class = InProcessGateway

    @asynccontextmanager
    async def lend(self, config, *, up=True):
        """As `Shared.lend`. A gateway in this process starts so quickly that each test can have its own."""
        gateway = await self.serve(config, headers=admin_headers(config))
        if up:
            await until_lanes_are_up(gateway, config)
        yield gateway
        await gateway.until_idle()
