"""An HTTP connection that only collects a reply, to be parsed once it is over. aiohttp would wake for each token."""

import asyncio
import json

import httptools


class Body(bytearray):
    async def readany(self):
        data = bytes(self)
        self.clear()
        return data


class Response:
    """What has come so far. It has as much of aiohttp's response as the harness's `Reply` reads."""

    def __init__(self, close):
        self.status = None  # until all headers have come
        self.headers = {}
        self.content = Body()
        self.complete = False
        self.close = close

    @property
    def content_type(self):
        return self.headers.get("content-type", "").partition(";")[0]


class Connection(asyncio.Protocol):
    def __init__(self):
        self.response = None  # to the latest request
        self._parser = httptools.HttpResponseParser(self)
        self._over = asyncio.Event()

    @property
    def is_open(self):
        return not self._transport.is_closing()

    async def post(self, path, headers, body):
        """Returns once the response is complete, or the connection is lost."""
        data = json.dumps(body)  # ASCII, so its length is in bytes
        headers = headers | {"host": "127.0.0.1", "content-type": "application/json", "content-length": len(data)}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", data]
        self.response = Response(self.close)
        self._over.clear()
        self._transport.write("\r\n".join(lines).encode())
        await self._over.wait()

    def close(self):
        self._transport.close()

    # Called by asyncio

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._parser.feed_data(data)

    def connection_lost(self, error):
        self._over.set()

    # Called by the parser

    def on_header(self, name, value):
        self.response.headers[name.decode().lower()] = value.decode()

    def on_headers_complete(self):
        self.response.status = self._parser.get_status_code()

    def on_body(self, data):
        self.response.content += data

    def on_message_complete(self):
        self.response.complete = True
        self._over.set()
