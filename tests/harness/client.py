"""A client that hides nothing: no retries, and every event and ending as it came."""

import io
import json
from contextlib import asynccontextmanager

import aiohttp

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}


def user(content):
    return {"role": "user", "content": content}


class Reply:
    """A reply as far as it has been read. The chat properties treat streamed and whole replies alike."""

    def __init__(self, response):
        self.status = response.status
        self.headers = response.headers
        self.streamed = response.content_type == "text/event-stream"
        self.body = bytearray()
        self.events = []
        self.comments = 0
        self.done = False  # `[DONE]` came
        self.cut = False  # the socket closed before the HTTP body ended
        self.leave = response.close  # disconnects
        self._content = response.content
        self._parsed = 0

    def __repr__(self):
        return f"<Reply {self.status} from {self.lane}: {bytes(self.body[-600:])!r}>"

    async def read(self, tokens=None):
        """Read to the end, or until this many words of answer and reasoning have come."""
        while tokens is None or len(f"{self.reasoning} {self.text}".split()) < tokens:
            try:
                data = await self._content.readany()
            except aiohttp.ClientError:
                self.cut, data = True, b""
            if not data:
                break
            self.body += data
            if self.streamed:
                self._parse()
        return self

    def _parse(self):
        end = self.body.rfind(b"\n", self._parsed) + 1 or self._parsed
        for line in self.body[self._parsed : end].splitlines():
            self.comments += line.startswith(b":")
            if line.strip() == b"data: [DONE]":
                self.done = True
            elif line.startswith(b"data:"):
                self.events.append(json.loads(line[5:]))
        self._parsed = end

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def objects(self):
        """The events of a stream, or the one object of a whole reply."""
        return self.events if self.streamed else [self.json] if self.body else []

    @property
    def lane(self):
        return self.headers.get("x-pacelane-lane")

    @property
    def error(self):
        return self._last("error", self.objects)

    @property
    def code(self):
        return (self.error or {}).get("code")

    @property
    def usage(self):
        return self._last("usage", self.objects)

    @property
    def choices(self):
        return [choice for each in self.objects for choice in each.get("choices") or []]

    @property
    def finish_reason(self):
        return self._last("finish_reason", self.choices)

    @property
    def whole(self):
        """Whether this is a finished answer, by every sign."""
        ended = self.done or not self.streamed
        return self.status == 200 and ended and not self.cut and not self.error and self.finish_reason is not None

    @property
    def text(self):
        return "".join(part.get("content") or "" for part in self._parts())

    @property
    def reasoning(self):
        return "".join(part.get("reasoning_content") or part.get("reasoning") or "" for part in self._parts())

    @property
    def tool_calls(self):
        """(name, arguments) of each call."""
        calls = {}
        for part in self._parts():
            for position, call in enumerate(part.get("tool_calls") or []):
                index, function = call.get("index", position), call["function"]
                name, arguments = calls.get(index, ("", ""))
                calls[index] = (name + function.get("name", ""), arguments + function.get("arguments", ""))
        return list(calls.values())

    def _parts(self):
        first = (choice for choice in self.choices if choice.get("index", 0) == 0)
        return [choice.get("delta") or choice.get("message") or {"content": choice.get("text")} for choice in first]

    @staticmethod
    def _last(key, objects):
        return next((each[key] for each in reversed(objects) if each.get(key)), None)


class Client:
    """Talks to a gateway or straight to an engine. Each request has its own connection, so leaving closes it."""

    def __init__(self, url, headers=None):
        self.url = url
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self._session = aiohttp.ClientSession(url, headers=headers, connector=connector)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        await self.close()

    async def close(self):
        await self._session.close()

    @asynccontextmanager
    async def open(self, method, path, body=None, headers=None):
        """A reply with only its headers read. Leaving the block disconnects. Bytes are sent as they are."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = ({} if data is None else {"content-type": "application/json"}) | (headers or {})
        payload = None if data is None else io.BytesIO(data)
        async with self._session.request(
            method, path, data=payload, headers=headers, allow_redirects=False
        ) as response:
            yield Reply(response)

    async def get(self, path, headers=None):
        async with self.open("GET", path, None, headers) as reply:
            return await reply.read()

    async def post(self, path, body=None, headers=None):
        async with self.open("POST", path, body, headers) as reply:
            return await reply.read()

    async def chat(self, model, prompt="Hello", *, headers=None, **fields):
        """A chat reply, read to its end. `fields` join the body, and may replace `messages`."""
        return await self.post("/v1/chat/completions", {"model": model, "messages": [user(prompt)], **fields}, headers)

    @asynccontextmanager
    async def running(self, model, prompt="Hello", **options):
        """`async with` a streamed chat reply whose first token has come."""
        async with self.stream(model, prompt, **options) as reply:
            assert (await reply.read(tokens=1)).status == 200, reply
            yield reply

    def stream(self, model, prompt="Hello", *, headers=None, **fields):
        """`async with` a streamed chat reply, to be read with `Reply.read`."""
        body = {"model": model, "messages": [user(prompt)], "stream": True, **fields}
        return self.open("POST", "/v1/chat/completions", body, headers)
