"""Splits what a client sends into requests, bounds their heads, and takes out any offer of `Upgrade`.

httptools takes such an offer as accepted and skips the request's body, in uvicorn as here. Java's client offers HTTP/2
with its first request. So each head is held until it is whole, and written out again without the offer.
"""

from collections.abc import Callable

import httptools

MAX_HEAD_BYTES = 64 * 1024
HEAD_TOO_LARGE = f"The request's headers are over {MAX_HEAD_BYTES} bytes."
LAST_CHUNK = b"0\r\n\r\n"


class BadRequest(Exception):
    """Its message is for the client."""


class RequestSplitter:
    def __init__(self, pass_head: Callable[[str, bytes], None], pass_body: Callable[[bytes], None]) -> None:
        """`pass_head` gets a request's HTTP version and head, and `pass_body` then gets the rest, in parts."""
        self.in_request = False
        self.in_body = False
        self._pass_head = pass_head
        self._pass_body = pass_body
        self._parser = self._new_parser()
        self._held_bytes = 0  # received since anything was passed on
        self._url = b""
        self._header_lines: list[bytes] = []
        self._chunked = False
        self._has_upgrade_header = False

    def feed(self, data: bytes) -> None:
        """Raises BadRequest."""
        while data:
            # No more of a head is parsed than the limit allows, so that it is refused however its bytes arrive.
            room = len(data) if self.in_body else MAX_HEAD_BYTES - self._held_bytes
            piece, data = data[:room], data[room:]
            self._held_bytes += len(piece)
            while piece:
                piece = self._parse(piece)
            if self._held_bytes >= MAX_HEAD_BYTES:
                raise BadRequest(HEAD_TOO_LARGE)

    def close(self) -> None:
        """Lets go of all that refers back to this or its owner."""
        del self._parser, self._pass_head, self._pass_body

    def _parse(self, data: bytes) -> bytes:
        """Returns what is yet to be parsed."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as stop:
            if self._offers_upgrade():
                head, rest = self._head(), data[stop.args[0] :]
                self._parser = self._new_parser()
                return head + rest
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, BadRequest):  # raised by a callback
                raise BadRequest(str(error.__context__)) from None
            raise BadRequest("Invalid HTTP request received.") from None
        return b""

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # ignores what follows `Connection: close`
        return parser

    def _offers_upgrade(self) -> bool:
        return self._has_upgrade_header and self._parser.should_upgrade()

    def _head(self) -> bytes:
        method, version = self._parser.get_method(), self._parser.get_http_version().encode()
        return b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._url, version, b"".join(self._header_lines))

    # What httptools calls.

    def on_message_begin(self) -> None:
        self.in_request = True
        self._url, self._header_lines = b"", []
        self._chunked = self._has_upgrade_header = False

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_body:  # a trailer
            return
        name = name.lower()
        if name == b"upgrade":
            self._has_upgrade_header = True
            return
        if name == b"transfer-encoding" and b"chunked" in value.lower():
            self._chunked = True
        self._header_lines.append(b"%b: %b\r\n" % (name, value))

    def on_headers_complete(self) -> None:
        if self._offers_upgrade():
            return
        # `feed` does not count the part of a head that came in one piece with the end of the request before it.
        if len(head := self._head()) > MAX_HEAD_BYTES:
            raise BadRequest(HEAD_TOO_LARGE)
        self.in_body, self._held_bytes = True, 0
        self._pass_head(self._parser.get_http_version(), head)

    def on_body(self, part: bytes) -> None:
        self._held_bytes = 0
        if part:
            self._pass_body(_as_chunk(part) if self._chunked else part)

    def on_message_complete(self) -> None:
        if self.in_body:
            self.in_request, self.in_body, self._held_bytes = False, False, 0
            if self._chunked:
                self._pass_body(LAST_CHUNK)


def _as_chunk(data: bytes) -> bytes:
    """`data` must not be empty, since an empty chunk ends the body."""
    return b"%x\r\n%b\r\n" % (len(data), data)
