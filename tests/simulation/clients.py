"""Sends each request on its API, and reads the reply as that API's clients would."""

import asyncio
import time
from dataclasses import dataclass
from functools import cached_property

from gateway.simulator import words
from tests.harness import Reply, user
from tests.simulation.connection import Connection
from tests.simulation.traffic import Request

PATHS = {"chat": "/v1/chat/completions"}  # any other API's path is its name
KEEP_ALIVE = 4  # seconds for which an idle connection is used again
SPECIAL_FIELDS = {
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "string"}}}},
    "seed": {"seed": 7},
}


@dataclass(eq=False)
class Exchange:
    """One request, as its client saw it."""

    request: Request
    began: float
    ended: float | None = None
    reply: Reply | None = None  # as far as it came
    left: bool = False

    @property
    def outcome(self):
        if self.left:
            return "left"
        if self.reply is None:
            return "never ended"
        return "whole" if self.claims_success else self.error_code

    @property
    def error_code(self):
        for event in self.reply.objects:
            if error := event.get("error") or (event.get("type") == "error" and event):
                return error.get("code") or error.get("type")
        return None

    @property
    def claims_success(self):
        reply, api = self.reply, self.request.api
        if not reply.streamed:
            return reply.status == 200
        if api in ("chat", "completions"):
            return reply.done
        last = "message_stop" if api == "messages" else "response.completed"
        return any(event.get("type") == last for event in reply.events)

    @cached_property
    def text(self):
        reply = self.reply
        if reply is None or reply.status != 200 or (self.left and not reply.streamed):
            return ""
        match self.request.api, reply.streamed:
            case "messages", True:
                return "".join(each["delta"]["text"] for each in reply.events if each["type"] == "content_block_delta")
            case "messages", False:
                return "".join(block["text"] for block in reply.json["content"])
            case "responses", True:
                return "".join(each["delta"] for each in reply.events if each["type"] == "response.output_text.delta")
            case "responses", False:
                return "".join(part["text"] for item in reply.json["output"] for part in item["content"])
        return reply.text


class Clients:
    """Like the SDKs, they keep a connection for another request, unless they have left in mid-reply."""

    def __init__(self, port):
        self.busy = 0
        self._port = port
        self._idle = []  # (since, connection), the newest last

    async def send(self, exchange):
        request, connection = exchange.request, await self._connect()
        self.busy += 1
        try:
            async with asyncio.timeout(request.patience):
                await connection.post(PATHS.get(request.api, f"/v1/{request.api}"), _headers(request), _body(request))
        except TimeoutError:
            exchange.left = True
        finally:
            self.busy -= 1
            if connection.response.complete:
                self._idle.append((time.monotonic(), connection))
            else:
                connection.close()
        exchange.ended = time.monotonic()
        if connection.response.status:
            exchange.reply = await Reply(connection.response).read()
            exchange.reply.cut = not (exchange.left or connection.response.complete)
        assert exchange.reply or exchange.left, f"request {request.number} was hung up on"

    def close(self):
        for _, connection in self._idle:
            connection.close()

    async def _connect(self):
        while self._idle:
            since, connection = self._idle.pop()
            if connection.is_open and time.monotonic() < since + KEEP_ALIVE:
                return connection
            connection.close()
        _, connection = await asyncio.get_running_loop().create_connection(Connection, "127.0.0.1", self._port)
        return connection


def _headers(request):
    headers = {"authorization": f"Bearer secret-of-{request.key}", "x-pacelane-pause": request.pause}
    headers["x-request-id"] = str(request.number)
    if request.priority:
        headers["x-pacelane-priority"] = request.priority
    if request.start_within:
        headers["x-pacelane-start-within"] = str(request.start_within)
    if request.floor is not None:
        headers["x-pacelane-floor"] = str(request.floor)
    return headers


def _body(request):
    messages = _messages(request)
    prompt, limit = messages[-1]["content"], request.tokens + 36
    fields = {
        "chat": {"messages": messages} | ({"max_tokens": limit} if request.limited else {}),
        "messages": {"messages": messages, "max_tokens": limit},
        # Unstreamed, it shows no progress, and a lane that hangs gets the time for the longest answer that is allowed.
        "responses": {"input": prompt} | ({} if request.stream else {"max_output_tokens": limit}),
        "completions": {"prompt": prompt, "max_tokens": limit},
        "embeddings": {"input": prompt},
    }
    body = {"model": request.route, **fields[request.api], **SPECIAL_FIELDS.get(request.special, {})}
    return body | ({"stream": True} if request.stream else {})


def _messages(request):
    """Only the last names the request, so that an engine can tell whose prompt it has."""
    messages = []
    if request.topic is not None:
        messages.append({"role": "system", "content": f"Topic {request.topic}." + " meadow" * request.topic_words})
    for asked, answered in request.turns:
        messages += [user("Say" + " river" * asked), {"role": "assistant", "content": words(answered)}]
    own = f"Request {request.number}. [[tokens={request.tokens}]]"
    said = " river" * request.prompt_words
    return [*messages, user(own + said if request.topic is None else f"Say{said} {own}")]
