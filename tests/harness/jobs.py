"""Jobs as a client sees them. `client` is a gateway or any `Client`, and `headers` carry a key."""

import json

from tests.harness.client import user
from tests.harness.waiting import until

CHAT_PATH = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")
_BOUNDARY = "pacelane-test-boundary"
FORM = {"content-type": f"multipart/form-data; boundary={_BOUNDARY}"}


def line(custom_id, prompt="Hello", model="chat", **fields):
    body = {"model": model, "messages": [user(prompt)], "max_tokens": 3} | fields
    return {"custom_id": custom_id, "method": "POST", "url": CHAT_PATH, "body": body}


def lines(count, prompt="Question", **fields):
    """Line 7 has the id `line-7`, and the prompt `Question 7`."""
    return [line(f"line-{number}", f"{prompt} {number}", **fields) for number in range(count)]


def jsonl(lines):
    return "".join(json.dumps(each) + "\n" for each in lines).encode()


def form(content, purpose="batch"):
    """The body of an upload of lines, or of bytes as they are. It goes with the headers `FORM`."""
    part = f"--{_BOUNDARY}\r\ncontent-disposition: form-data; name="
    head = f'{part}"purpose"\r\n\r\n{purpose}\r\n{part}"file"; filename="lines.jsonl"\r\n\r\n'
    data = content if isinstance(content, bytes) else jsonl(content)
    return head.encode() + data + f"\r\n--{_BOUNDARY}--\r\n".encode()


async def until_store(client, headers=None):
    """Wait until the store answers. A gateway is ready before that."""

    async def answers():
        return (await client.get("/v1/batches", headers)).status != 503

    await until(answers)


async def upload(client, content, headers=None):
    """The reply to an upload."""
    return await client.post("/v1/files", form(content), FORM | (headers or {}))


async def create(client, file_id, headers=None, **fields):
    """The reply to a request for a job."""
    body = {"input_file_id": file_id, "endpoint": CHAT_PATH, "completion_window": "24h"} | fields
    return await client.post("/v1/batches", body, headers)


async def submit(client, content, headers=None, **fields):
    """Upload lines, and return the job made of them."""
    await until_store(client, headers)
    file = _accepted(await upload(client, content, headers))
    return _accepted(await create(client, file["id"], headers, **fields))


async def until_job(client, job, condition, headers=None, timeout=60):
    """Wait until `condition` holds for the job as it is now, and return that. The store may be away meanwhile."""
    reply = None

    async def holds():
        nonlocal reply
        reply = await client.get(f"/v1/batches/{job['id']}", headers)
        return reply.status != 503 and condition(_accepted(reply))

    await until(holds, timeout=timeout, every=timeout / 600, describe=lambda: bytes(reply.body).decode())
    return reply.json


async def until_answered(client, job, count, headers=None):
    return await until_job(client, job, lambda now: now["request_counts"]["completed"] >= count, headers)


async def ended(client, job, headers=None, timeout=60):
    return await until_job(client, job, lambda now: now["status"] in ENDED, headers, timeout)


async def read(client, file_id, headers=None):
    """The lines of a file, or none if there is no file."""
    if file_id is None:
        return []
    reply = await client.get(f"/v1/files/{file_id}/content", headers)
    assert reply.status == 200 and not reply.cut, reply
    return [json.loads(each) for each in reply.body.splitlines()]


async def results(client, job, headers=None):
    """Wait for the job's end, and return its answers and its failures, each by id. No id may come twice."""
    job = await ended(client, job, headers)
    files = [await read(client, job.get(name), headers) for name in ("output_file_id", "error_file_id")]
    ids = [each["custom_id"] for file in files for each in file]
    assert len(ids) == len(set(ids)), sorted(ids)
    assert [len(file) for file in files] == [job["request_counts"][name] for name in ("completed", "failed")], job
    return tuple({each["custom_id"]: each for each in file} for file in files)


def _accepted(reply):
    assert reply.status == 200, reply
    return reply.json
