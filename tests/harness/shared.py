"""One gateway process that tests use in turn, each with its own config."""

import socket
from contextlib import asynccontextmanager
from string import ascii_lowercase
from urllib.parse import quote

from gateway.simulator import Engine
from tests.harness.process import Gateway

_SECTIONS = ("alerts", "timeouts", "limits", "keys", "access")


def chat_config(*lanes, fallback=(), **settings):
    """Lanes `a`, `b` and so on, each an engine or a mapping and on a GPU of its own, under one route, `chat`.

    A setting that names a section of the file is that section. The others belong to the route.
    """
    entries = {
        name: {"gpus": [gpu]} | ({"url": lane} if isinstance(lane, Engine) else lane)
        for gpu, (name, lane) in enumerate(zip(ascii_lowercase, [*lanes, *fallback], strict=False))
    }
    sections = {name: settings.pop(name) for name in _SECTIONS if name in settings}
    route = {"lanes": list(entries)[: len(lanes)], "fallback": list(entries)[len(lanes) :], **settings}
    return {"lanes": entries, "routes": {"chat": route}, **sections}


class Shared:
    def __init__(self, directory):
        self._directory = directory
        self._last = None
        # A config needs a lane. Between tests it is a port that refuses connections, and that nobody else can take.
        self._nowhere = socket.socket()
        self._nowhere.bind(("127.0.0.1", 0))
        self._parked = {"lanes": {"parked": {"url": f"http://127.0.0.1:{self._nowhere.getsockname()[1]}"}}}

    def close(self):
        self._kill()
        self._nowhere.close()

    def _kill(self):
        if self._last and self._last.process:
            self._last.end_process()
        self._last = None

    @asynccontextmanager
    async def lend(self, config, *, up=True):
        """If the config has an admin key, requests carry it unless they give their own `authorization`."""
        headers = admin_headers(config)
        last, self._last = self._last, Gateway(self._directory, headers, self._last and self._last.port)
        async with self._last as gateway:
            try:
                gateway.log_path.write_bytes(b"")
                if last:
                    gateway.process = last.process
                else:
                    gateway.write_config(self._parked)
                    await gateway.start()
                await gateway.reload(config)
                if up:
                    await until_lanes_are_up(gateway, config)
                yield gateway
                await gateway.until_idle()
                for name, lane in (await gateway.lanes()).items():
                    if lane["state"] == "drained":  # a drain belongs to the name, which the next test may use
                        await gateway.post(f"/admin/lanes/{quote(name, safe='')}/resume")
                await gateway.reload(self._parked)
                await gateway.until_status(lambda now: [lane["name"] for lane in now["lanes"]] == ["parked"])
                gateway.assert_no_traceback()
            except BaseException:
                self._kill()  # whatever went wrong must not fail the next test too
                raise


def admin_headers(config):
    admin = [key["key"] for key in config.get("keys", {}).values() if key.get("admin")]
    return {"authorization": f"Bearer {admin[0]}"} if admin else None


async def until_lanes_are_up(gateway, config):
    await gateway.until_status(lambda now: _up(now) >= set(config["lanes"]))


def _up(status):
    """The config's names of the lanes that are up. A server with several models has lanes called NAME/MODEL."""
    return {lane["name"].partition("/")[0] for lane in status["lanes"] if lane["state"] == "up"}
