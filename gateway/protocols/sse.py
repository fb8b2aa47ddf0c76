"""Server-sent events, read from bytes that may be split anywhere."""

from gateway.protocols.chunks import holds_error
from gateway.protocols.errors import BadReply

MAX_EVENT_BYTES = 64 * 2**20
CR, LF = b"\r\n"  # as numbers, which Python finds in bytes several times faster
DONE = b"[DONE]"
PROXY_ERROR = b"proxy error:"  # llama.cpp's router writes this into a stream whose model has died

Event = tuple[bytes, bytes]  # (name, data); the name is empty if there is none


class EventReader:
    """Drops comments, ids, retry hints and stray text that is no error. An event's data never holds a line break."""

    def __init__(self) -> None:
        self._partial = bytearray()  # of a line
        self._name = b""
        self._data: list[bytes] = []
        self._bare: list[bytes] = []  # lines of JSON that came with no `data:`
        self._size = 0
        self._after_cr = False
        self._fresh = True  # a byte order mark may come
        self._between = True  # nothing is pending

    def feed(self, chunk: bytes) -> list[Event]:
        if self._between and (events := _plain_events(chunk)):  # nearly every read
            self._fresh = False
            return events
        if self._after_cr and chunk.startswith(b"\n"):
            chunk = chunk[1:]
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        events = [event for line in lines for event in self._line(line)]
        if self._size + len(self._partial) > MAX_EVENT_BYTES:
            raise BadReply(f"sent an event of over {MAX_EVENT_BYTES} bytes")
        self._between = not (self._partial or self._data or self._bare or self._name or self._after_cr)
        return events

    def close(self) -> list[Event]:
        """Some servers end without the last blank line."""
        return [] if self._between else self.feed(b"\n\n\n")

    def _line(self, line: bytes) -> list[Event]:
        if self._fresh:
            line, self._fresh = line.removeprefix(b"\xef\xbb\xbf"), False
        if not line:
            return self._end_event()
        if line.startswith(PROXY_ERROR):
            return [*self._end_event(), (b"error", line)]
        name, _, value = line.partition(b":")
        if name in (b"data", b"error"):  # older llama.cpp sent errors in a field of their own
            self._data.append(value.removeprefix(b" "))
            self._size += len(line)
        elif self._bare or line.startswith(b"{"):
            return self._bare_line(line)
        if name in (b"event", b"error"):
            self._name = value.strip() if name == b"event" else name
        return []

    def _bare_line(self, line: bytes) -> list[Event]:
        """JSON outside any field, on one line or indented over several. Only an error is kept."""
        self._bare.append(line)
        self._size += len(line)
        if line[:1].isspace() or not line.rstrip().endswith(b"}"):
            return []
        data, self._bare = b" ".join(self._bare), []
        return [*self._end_event(), (b"error", data)] if holds_error(data) else []

    def _end_event(self) -> list[Event]:
        # The data is JSON, in which a line break between lines is only white space.
        events = [(self._name, b" ".join(self._data))] if self._data else []
        self._name, self._data, self._bare, self._size = b"", [], [], 0
        return events


def _plain_events(chunk: bytes) -> list[Event]:
    """Empty unless the chunk is whole events, each of one line of data."""
    parts = chunk.split(b"\n\n")
    if parts.pop() or CR in chunk:
        return []
    events = []
    for part in parts:
        if part[:6] != b"data: " or LF in part:
            return []
        events.append((b"", part[6:]))
    return events


def frame(data: bytes, name: bytes = b"") -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, data) if name else b"data: %b\n\n" % data
