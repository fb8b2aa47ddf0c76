"""A streaming client that does little while the clock runs, and an engine that does as little."""

import asyncio
import json
import math
import secrets
import time
from dataclasses import dataclass, field
from functools import cached_property

import aiohttp

from gateway.simulator import Engine, Script, words
from tests.harness import CHAT, user

KEY = f"sk-{secrets.token_hex(32)}"  # sent with every request, for the proxies that check one
TICK = 0.05  # seconds between readings of a process's own lateness
_PROSE = "the parties agree that notice under this clause must be given in writing within thirty days of any breach"


def prose(dice, tokens):
    """Text of about this many tokens, which no cache has seen."""
    return " ".join(dice.choices(_PROSE.split(), k=tokens))


def chat_body(model, content):
    return json.dumps({"model": model, "messages": [user(content)], "stream": True}).encode()


@dataclass
class Stream:
    """One request, timed at the client."""

    tokens: int  # how many were asked for
    sent: float
    first: float = math.inf
    last: float = math.inf
    ended: bool = False  # with a 200 and a complete HTTP body
    body: bytearray = field(default_factory=bytearray, repr=False)

    @property
    def wait(self):
        return self.first - self.sent

    @property
    def speed(self):
        return (self.tokens - 1) / max(self.last - self.first, 1e-9)

    @cached_property
    def whole(self):
        """Whether every word came once, then a finish reason and `[DONE]`."""
        data = [line[5:].strip() for line in self.body.splitlines() if line.startswith(b"data:")]
        if not self.ended or data[-1:] != [b"[DONE]"]:
            return False
        choices = [choice for event in data[:-1] for choice in json.loads(event).get("choices", ())]
        text = "".join(choice["delta"].get("content") or "" for choice in choices)
        return text == words(self.tokens) and any(choice.get("finish_reason") for choice in choices)


def client(url, timeout=120):
    """Connections are kept alive, as the SDKs keep them. `timeout` bounds each request, in seconds."""
    return aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(total=timeout, ceil_threshold=math.inf),
        headers={"content-type": "application/json", "accept-encoding": "identity", "authorization": f"Bearer {KEY}"},
    )


async def ask(session, body, tokens, headers=None):
    """A failure is not raised: it leaves a stream that is not whole."""
    stream = Stream(tokens, time.monotonic())
    try:
        async with session.post(CHAT, data=aiohttp.BytesPayload(body), headers=headers) as response:
            async for data in response.content.iter_any():
                stream.body += data
                stream.last = time.monotonic()
                if stream.first == math.inf and b'"w0"' in stream.body:
                    stream.first = stream.last
            stream.ended = response.status == 200
    except (aiohttp.ClientError, TimeoutError):
        pass
    return stream


async def repeat(request, clients, seconds):
    """Each client awaits `request()` again and again, and starts none after `seconds`. Returns all results."""
    deadline, results = time.monotonic() + seconds, []

    async def one_client():
        while time.monotonic() < deadline:
            results.append(await request())

    await asyncio.gather(*(one_client() for _ in range(clients)))
    return results


async def watch_lateness(readings):
    """Until cancelled, note by how many seconds this event loop's timers are late."""
    while True:
        due = time.monotonic() + TICK
        await asyncio.sleep(TICK)
        readings.append(time.monotonic() - due)


def expect_whole(streams, where):
    if broken := [stream for stream in streams if not stream.whole]:
        raise SystemExit(f"{where}: {len(broken)} of {len(streams)} replies were not whole: {broken[0].body[-400:]}")


def fast_engine():
    """An engine that plays a reply written beforehand, so that it is never what limits a proxy. See `recite`."""
    return Engine(dialect="openai", keep_alive=60, scripts={"/health": Script([b"ok"], content_type="text/plain")})


def recite(engine, tokens, speed=math.inf):
    """Make each reply `tokens` long, one write a token, at `speed` tokens/s."""

    def event(choices, **fields):
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1_800_000_000, "model": engine.model}
        return f"data: {json.dumps(head | {'choices': choices} | fields, separators=(',', ':'))}\n\n".encode()

    def delta(finish=None, **fields):
        return event([{"index": 0, "delta": fields, "finish_reason": finish}])

    chunks = [delta(role="assistant", content="") + delta(content="w0")]
    for number in range(1, tokens):
        chunks += [1 / speed, delta(content=f" w{number}")]
    usage = {"prompt_tokens": 200, "completion_tokens": tokens, "total_tokens": 200 + tokens}
    chunks[-1] += delta("stop") + event([], usage=usage) + b"data: [DONE]\n\n"
    engine.scripts[CHAT] = Script(chunks)
