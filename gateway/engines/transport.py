"""httpx's transport to engines. It runs on aiohttp, since httpx's own pool stalls at 1,000 connections.

The ready-made one, httpx-aiohttp, wraps each read in three more layers, which a gateway pays for on every token.
"""

import ssl
from collections.abc import AsyncIterator

import aiohttp
import httpx
from yarl import URL

AUTOMATIC_HEADERS = ("User-Agent", "Accept", "Accept-Encoding", "Content-Type")


class AiohttpTransport(httpx.AsyncBaseTransport):
    """It raises aiohttp's errors, which tell more causes apart than httpx's."""

    def __init__(self, trust: ssl.SSLContext, connect_timeout: float, keep_alive: float) -> None:
        self._trust, self._connect_timeout, self._keep_alive = trust, connect_timeout, keep_alive
        self._session: aiohttp.ClientSession | None = None  # until the first request, as it needs a running loop

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        self._session = self._session or self._new_session()
        response = await self._session.request(
            request.method,
            URL(str(request.url), encoded=True),
            headers=[(name.decode(), value.decode()) for name, value in request.headers.raw],
            data=request.content or None,
            allow_redirects=False,
            server_hostname=request.extensions.get("sni_hostname"),
        )
        return httpx.Response(response.status, headers=response.raw_headers, stream=ReplyStream(response))

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        # With a limit, a full pool would be a hidden queue.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=self._keep_alive, ssl=self._trust)
        return aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(connect=self._connect_timeout, sock_connect=self._connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=AUTOMATIC_HEADERS,
            auto_decompress=False,
        )


class ReplyStream(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.read = response.content.readany  # what has come, or nothing at the end; cheaper than iterating

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._response.content.iter_any()

    async def aclose(self) -> None:
        self._response.release()  # which closes the socket, unless all of the body has come
        await self._response.wait_for_close()
