"""HTTP to one server. It uses no proxy, follows no redirect and keeps no cookie."""

import asyncio
import copy
import errno
import os
import ssl
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, cast

import aiohttp
import httpx
import msgspec

from gateway.domain import UNKNOWN_ISSUER_CODES, Kind
from gateway.engines.faults import Fault, classify
from gateway.engines.stall import StallWatch
from gateway.engines.transport import AiohttpTransport, ReplyStream
from gateway.engines.wording import ANY_SERVER
from gateway.protocols.request import Payload

KEEP_ALIVE = 3  # seconds; llama.cpp and vLLM close idle connections at 5
STALE = 0.5  # seconds within which a dead pooled connection shows itself
JSON = "application/json"
REFUSED = "connection refused"
UNRESOLVED = "its host name does not resolve"
STALLED = "was not heard, as the gateway itself stood still"
MAX_REPLY_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**20
OWN_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS, errno.ENOMEM)
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

# Takes a reply's next bytes, or none at its end, and returns those that are ready, with an engine's mistakes corrected.
Mender = Callable[[bytes], bytes]


def changed_at(path: str | None) -> float:
    return os.path.getmtime(path) if path and os.path.exists(path) else 0


@lru_cache(maxsize=32)
def _trust(ca_file: str | None, modified: float) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)


class Reply:
    """A response whose body is still to be read. Closing it early closes the socket, which stops the engine."""

    def __init__(self, response: httpx.Response, connection: "Connection") -> None:
        self._connection = connection
        self.status = response.status_code
        self.mender: Mender | None = None
        self._response = response
        self._next_chunk = cast(ReplyStream, response.stream).read

    @property
    def content_type(self) -> str:
        return str(self._response.headers.get("content-type", ""))

    @property
    def has_length(self) -> bool:
        return "content-length" in self._response.headers

    async def read(self) -> bytes:
        """The next bytes, or none at the end."""
        try:
            while True:
                chunk = await self._next_chunk()
                ready = self.mender(chunk) if self.mender else chunk
                if ready or not chunk:
                    return ready
        except NETWORK_ERRORS:
            raise Fault(Kind.BROKEN, "closed the connection in mid-reply") from None

    async def read_all(self, limit: int = MAX_REPLY_BYTES) -> bytes:
        body = bytearray()
        while chunk := await self.read():
            body += chunk
            if len(body) > limit:
                raise Fault(Kind.ERROR, f"sent a reply of over {limit} bytes")
        return bytes(body)

    async def close(self) -> None:
        self._connection.in_use -= 1
        await self._response.aclose()


class Connection:
    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        ca_file: str | None = None,
        timeout: float = 3,
        pod: str | None = None,
    ) -> None:
        """With a `pod`, that address is called, under the name that `url` has."""
        self.url = url
        self._pod = pod
        self.in_use = 0  # requests between `open` and the `close` of their reply
        self.wording = ANY_SERVER  # until the engine is known
        self.mender_for: Callable[[str, bytes], Mender | None] | None = None  # given a request's path and body
        self._connect_timeout = timeout
        self._headers = {"user-agent": "pacelane"}
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"
        self._extensions: dict[str, object] = {}
        if pod:
            named = httpx.URL(url)
            self._headers["host"] = named.netloc.decode()
            if named.scheme == "https":
                self._extensions["sni_hostname"] = named.raw_host.decode()
        trust = _trust(ca_file, changed_at(ca_file))
        self._pooled, self._fresh = AiohttpTransport(trust, timeout, KEEP_ALIVE), AiohttpTransport(trust, timeout, 0)
        self._urls: dict[str, httpx.URL] = {}

    def under(self, prefix: str) -> "Connection":
        """To a server that this one has behind a path. It uses the same sockets, and needs no `close`."""
        inner = copy.copy(self)
        inner.url, inner._urls, inner.mender_for = self.url + prefix, {}, None
        return inner

    async def open(
        self, path: str, body: bytes | None = None, headers: Mapping[str, str] | None = None, content_type: str = JSON
    ) -> Reply:
        """POSTs `body`, or GETs. Any status but 200 is a Fault."""
        if path not in self._urls:
            url = httpx.URL(self.url + path)  # parsing it costs too much to repeat for each request
            self._urls[path] = url.copy_with(host=self._pod) if self._pod else url
        request = httpx.Request(
            "GET" if body is None else "POST",
            self._urls[path],
            headers={**(headers or {}), "content-type": content_type, **self._headers},
            stream=httpx.ByteStream(body or b""),  # unlike `content`, it leaves Host and the length to aiohttp
            extensions=self._extensions,
        )
        request.read()
        self.in_use += 1
        try:
            reply = Reply(await self._send(request), self)
        except BaseException:
            self.in_use -= 1
            raise
        if reply.status == 200:
            if self.mender_for and body:
                reply.mender = self.mender_for(path, body)
            return reply
        try:
            raise classify(reply.status, await reply.read_all(MAX_ERROR_BYTES), path, self.wording)
        finally:
            await reply.close()

    async def json(self, path: str, body: object = None, timeout: float = 5) -> dict[str, Any]:
        try:
            value = msgspec.json.decode(await self.fetch(path, body, timeout))
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise Fault(Kind.ERROR, f"did not answer {path} with a JSON object", 200)
        return value

    async def fetch(
        self, path: str, body: object = None, timeout: float = 5, headers: Mapping[str, str] | None = None
    ) -> bytes:
        """`body` is sent as JSON, unless it is a Payload already."""
        payload = body if isinstance(body, Payload) else Payload(msgspec.json.encode(body))
        watch = StallWatch(timeout)
        try:
            async with asyncio.timeout(timeout):
                reply = await self.open(path, None if body is None else payload.data, headers, payload.content_type)
                try:
                    return await reply.read_all()
                finally:
                    await reply.close()
        except TimeoutError:
            if watch.stalled:
                raise Fault(Kind.LOCAL, STALLED) from None
            raise Fault(Kind.TIMEOUT, f"did not answer {path} in {timeout:g} s") from None
        finally:
            watch.stop()

    async def close(self) -> None:
        await self._pooled.aclose()
        await self._fresh.aclose()

    async def _send(self, request: httpx.Request) -> httpx.Response:
        began = time.monotonic()
        try:
            return await self._send_on(self._pooled, request)
        except Fault as fault:
            if fault.kind is not Kind.BROKEN or time.monotonic() > began + STALE:
                raise
        # The server may have closed a pooled connection just as it was used, which is no fault of the lane's.
        request.headers["connection"] = "close"
        try:
            return await self._send_on(self._fresh, request)
        except Fault as fault:
            fault.hung_up_first = True
            raise

    async def _send_on(self, transport: AiohttpTransport, request: httpx.Request) -> httpx.Response:
        watch = StallWatch(self._connect_timeout)
        try:
            return await transport.handle_async_request(request)
        except NETWORK_ERRORS as error:
            # In a stall, connecting times out, and servers hang up on a connection that stays silent.
            raise (Fault(Kind.LOCAL, STALLED) if watch.stalled else _network_fault(error)) from None
        finally:
            watch.stop()


def _why_tls_failed(error: object) -> str:
    if not isinstance(error, ssl.SSLCertVerificationError):
        return "TLS failed; check that the server speaks https on this port"
    fix = "; for a private CA, set `ca_file`" if error.verify_code in UNKNOWN_ISSUER_CODES else ""
    return f"TLS failed: {error.verify_message.rstrip('.')}{fix}"


def _network_fault(cause: Exception) -> Fault:
    if isinstance(cause, OSError) and cause.errno in OWN_SHORTAGES:
        return Fault(Kind.LOCAL, f"could not be called by the gateway: {os.strerror(cause.errno).lower()}")
    if isinstance(cause, aiohttp.ClientSSLError):
        return Fault(Kind.UNREACHABLE, _why_tls_failed(getattr(cause, "certificate_error", None)))
    if isinstance(cause, aiohttp.ClientConnectorDNSError):
        return Fault(Kind.UNREACHABLE, UNRESOLVED)
    if isinstance(cause, aiohttp.ClientConnectorError):
        refused = cause.errno in (errno.ECONNREFUSED, None)
        return Fault(Kind.UNREACHABLE, REFUSED if refused else os.strerror(cause.errno or 0).lower())
    if isinstance(cause, aiohttp.ConnectionTimeoutError):
        return Fault(Kind.UNREACHABLE, "connecting timed out")
    return Fault(Kind.BROKEN, "closed the connection without a reply")
