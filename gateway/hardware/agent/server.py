"""The agent's HTTP server. It answers from the latest reading, so no request ever waits for NVML."""

import asyncio
import hmac
import json
import logging
import threading
import time
from typing import Self

import msgspec
from aiohttp import web

from gateway.hardware import launches
from gateway.hardware.agent import mixtures
from gateway.hardware.agent.nvml import Gpus
from gateway.hardware.readings import PATH, Report

log = logging.getLogger("pacelane")

INTERVAL = 0.5  # seconds between readings
STALE = 10  # seconds; NVML can hang on a failing card, and an old reading must not pass for news


class Sampler:
    """Reads in a daemon thread, which cannot keep the process from ending if it hangs."""

    def __init__(self, gpus: Gpus) -> None:
        self._gpus = gpus
        self._started_at = time.time()
        self._faults: dict[int, str | None] = {}
        self._latest = self._sample()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="nvml", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join(timeout=1)

    @property
    def report(self) -> bytes | None:
        taken_at, body = self._latest
        return body if time.monotonic() - taken_at < STALE else None

    def _run(self) -> None:
        while not self._stop.wait(INTERVAL):
            self._latest = self._sample()

    def _sample(self) -> tuple[float, bytes]:
        readings = self._gpus.read()
        for reading in readings:
            if reading.fault != self._faults.get(reading.index):
                log.warning("GPU %d %s", reading.index, reading.fault or "answers again")
                self._faults[reading.index] = reading.fault
        return time.monotonic(), msgspec.json.encode(Report(readings, self._started_at, self._gpus.driver))


def application(sampler: Sampler, token: str | None) -> web.Application:
    expected = f"Bearer {token}".encode()

    async def healthz(request: web.Request) -> web.Response:
        return web.json_response({"status": "ok"}) if sampler.report else _stale()

    def require_token(request: web.Request) -> None:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if token and not hmac.compare_digest(given, expected):
            error = json.dumps({"error": {"message": "Send the agent's token as a bearer token."}})
            headers = {"www-authenticate": "Bearer"}
            raise web.HTTPUnauthorized(text=error, content_type="application/json", headers=headers)

    async def gpus(request: web.Request) -> web.Response:
        require_token(request)
        return web.Response(body=report, content_type="application/json") if (report := sampler.report) else _stale()

    async def experts(request: web.Request) -> web.Response:
        require_token(request)
        try:
            question = msgspec.json.decode(await request.read(), type=launches.Question)
        except (ValueError, RecursionError) as error:
            return web.json_response({"error": {"message": str(error)}}, status=400)
        answer = await asyncio.to_thread(mixtures.answer, question)
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    app = web.Application()
    app.add_routes([web.get("/healthz", healthz), web.get(PATH, gpus), web.post(launches.PATH, experts)])
    return app


def _stale() -> web.Response:
    return web.json_response({"error": {"message": f"NVML has not answered for {STALE} s."}}, status=503)
