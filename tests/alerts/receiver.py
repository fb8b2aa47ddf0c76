"""A webhook's receiver on loopback."""

import asyncio

from aiohttp import web

from tests.harness import until

SECRET = "T0-s3cret-path"
HANG = 0


class Receiver:
    def __init__(self):
        self.status = 200  # or HANG
        self.attempts, self.alerts = [], []
        app = web.Application()
        app.router.add_post(f"/hooks/{SECRET}", self._receive)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01, handler_cancellation=True)

    async def __aenter__(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/hooks/{SECRET}?thread=a%2Fb"
        self.settings = {"webhook": self.url}
        return self

    async def __aexit__(self, *exception):
        await self._runner.cleanup()

    @property
    def events(self):
        return [alert["event"] for alert in self.alerts]

    async def until(self, *events, timeout=120):
        """Waits for this many alerts, which must be these. Returns the last."""
        await until(lambda: len(self.alerts) >= len(events), timeout=timeout, every=0.2, describe=lambda: self.alerts)
        assert self.events == list(events)
        return self.alerts[-1]

    async def _receive(self, request):
        assert (request.content_type, request.query["thread"]) == ("application/json", "a/b")
        self.attempts.append(await request.json())
        if self.status == HANG:
            await asyncio.Event().wait()
        if self.status < 300:
            self.alerts.append(self.attempts[-1])
        return web.Response(status=self.status, text=None if self.status == 204 else request.path)
