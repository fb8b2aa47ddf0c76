"""The demo's job: the same questions on each of a set of documents, through the Files and Batch APIs."""

import asyncio
import json
import random
from contextlib import suppress
from itertools import count

import aiohttp

from gateway.simulator.settings import Json
from gateway.simulator.traffic import document

ROUTE = "archive"
DOCUMENTS = 12
WORDS = (1200, 2000)  # the least and most in a document
TOPICS = ("the parties", "the term", "payment", "notice", "liability", "termination", "assignment", "governing law")

_ENDPOINT = "/v1/chat/completions"
_ENDED = ("completed", "cancelled", "expired", "failed")


async def run(url: str, documents: int = DOCUMENTS, pause: float = 3) -> None:
    """Runs one job after another until cancelled. `pause` is the seconds between two looks at a job."""
    async with aiohttp.ClientSession(url) as session:
        api = _Api(session, pause)
        for seed in count():
            await _review(api, _lines(documents, random.Random(seed)))


def _lines(documents: int, chance: random.Random) -> bytes:
    """Question by question, which is the worst order for a cache. It is the gateway that puts them right."""
    texts = [document(chance, WORDS) for _ in range(documents)]
    lines = (_line(number, text, topic) for topic in TOPICS for number, text in enumerate(texts))
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def _line(number: int, text: str, topic: str) -> Json:
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": f"In about 40 words, what does this contract say of {topic}?"},
    ]
    body = {"model": ROUTE, "messages": messages}
    return {"custom_id": f"contract {number}: {topic}", "method": "POST", "url": _ENDPOINT, "body": body}


class _Api:
    def __init__(self, session: aiohttp.ClientSession, pause: float) -> None:
        self._session = session
        self.pause = pause

    async def call(self, method: str, path: str, body: Json | None = None, upload: bytes | None = None) -> Json | None:
        """None if the gateway refuses, as when a visitor has deleted the file. Waits while the gateway is not ready."""
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._session.request(method, path, json=body, data=upload and _form(upload)) as response:
                    if response.status < 500:
                        return dict(await response.json()) if response.ok else None
            await asyncio.sleep(self.pause)


def _form(lines: bytes) -> aiohttp.FormData:
    form = aiohttp.FormData({"purpose": "batch"})
    form.add_field("file", lines, filename="contracts.jsonl")
    return form


async def _review(api: _Api, lines: bytes) -> None:
    """Deletes the job's files once it has ended, so that a demo that is left running does not fill the disk."""
    if file := await api.call("POST", "/v1/files", upload=lines):
        request = {"input_file_id": file["id"], "endpoint": _ENDPOINT, "completion_window": "24h"}
        job = await api.call("POST", "/v1/batches", request)
        while job and job["status"] not in _ENDED:
            await asyncio.sleep(api.pause)
            job = await api.call("GET", f"/v1/batches/{job['id']}")
        results = [job.get("output_file_id"), job.get("error_file_id")] if job else []
        for file_id in filter(None, [file["id"], *results]):
            await api.call("DELETE", f"/v1/files/{file_id}")
    await asyncio.sleep(api.pause)
