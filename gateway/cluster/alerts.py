"""What replicas have told the webhook, as one text in Redis. A replica tells only news that it has first put there."""

import asyncio
from importlib.resources import files

from redis.asyncio import Redis

from gateway.cluster.link import CONNECTING
from gateway.cluster.names import Names
from gateway.cluster.rights import RightsWarning

LIFE = 32 * 86400  # seconds after its last change: the longest period of a quota, and a day


class AlertBoard:
    """Its methods raise one of `link.TROUBLE`."""

    def __init__(self, client: Redis, names: Names) -> None:
        self._client, self._key = client, names.alerts_key
        self._rights = RightsWarning("share alerts")
        self._script = client.register_script(files("gateway.cluster").joinpath("alerts.lua").read_text())

    async def read(self) -> str:
        with self._rights.watching():
            async with asyncio.timeout(CONNECTING):
                return str(await self._client.hget(self._key, "told") or "")

    async def replace(self, old: str, new: str) -> bool:
        """False if another replica has changed it since `old` was read."""
        with self._rights.watching():
            async with asyncio.timeout(CONNECTING):
                return bool(await self._script([self._key], [old, new, LIFE]))
