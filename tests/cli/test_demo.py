import asyncio
import json
import os
import re
import signal
import socket
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

from gateway.jobs.desk import FILE_NAME
from gateway.simulator.volta import MORTAL
from tests.harness import Client, until


@asynccontextmanager
async def demo(home, *flags):
    """The user's state folder, database and temporary folder are all in `home`."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("XDG_")}
    env |= {"HOME": str(home), "PACELANE_STATE_DIR": str(home), "TMPDIR": str(home)}
    env["PACELANE_DATABASE"] = f"postgresql://me@/mine?host={home}"
    command = [sys.executable, "-m", "gateway", "demo", *flags]
    process = await asyncio.create_subprocess_exec(*command, env=env, stdout=PIPE, stderr=PIPE)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


async def test_the_demo_does_what_it_says(tmp_path):
    async with demo(tmp_path, "--port", "0", "--outage-every", "8") as process:
        welcome = (await process.stdout.readuntil(b"Ctrl-C to stop.\n")).decode()
        assert "simulated" in welcome
        url = re.search(r"Dashboard +(http://127\.0\.0\.1:\d+)/ui", welcome)[1]
        async with Client(url) as client:
            assert (await client.get("/ui")).status == 200
            pasted = asyncio.create_task(
                client.post("/v1/chat/completions", json.loads(re.search("-d '(.*)'", welcome)[1]))
            )
            seen = set()

            async def everything_has_happened():
                status = (await client.get("/admin/status")).json
                assert status["label"].startswith("Simulated")
                seen.update(events(status, seen))
                seen.update(job_events((await client.get("/admin/jobs")).json["jobs"]))
                return len(seen) == 12

            await until(everything_has_happened, timeout=120, every=0.1, describe=lambda: f"only {seen}")
            reply = await pasted
            assert reply.whole
            assert "simulated answer" in reply.text
            assert len((await client.get("/admin/usage?by=day")).json["usage"]) >= 30
            assert (await client.get("/admin/outages?until=1h")).json["outages"]
            [folder] = tmp_path.iterdir()
            assert folder.name.startswith("pacelane-demo-")
            assert (folder / FILE_NAME).exists()

        process.send_signal(signal.SIGINT)
        output, errors = await process.communicate()
    assert process.returncode == 0
    assert not errors
    assert all(f"Simulated: {MORTAL}" in line for line in output.decode().splitlines())
    assert not list(tmp_path.iterdir())


def events(status, earlier):
    state = next(lane["state"] for lane in status["lanes"] if lane["name"] == MORTAL)
    served = [record for record in status["requests"] if not record["error"]]
    attempts = [attempt for record in served for attempt in record["attempts"]]
    happened = {
        "a lane dies": state == "down",
        "it returns": state == "up" and "a lane dies" in earlier,
        "a stream is continued": any(each["continues"] and not each["resumes"] for each in attempts),
        "batch work is paused": any(waiter["paused"] and waiter["route"] == "archive" for waiter in status["queue"]),
        "a person starts in time": any(record["start_kept"] for record in served),
        "a floor is kept": any(record["floor_kept"] for record in served),
        "a request waits with a reason": any(waiter["reasons"] for waiter in status["queue"]),
        "the router picks the reasoner": any(record["chosen"] == "reasoner" for record in served),
        "GPUs draw power": any(gpu["power"] for host in status["hosts"] for gpu in host["gpus"]),
    }
    return [event for event, so in happened.items() if so]


def job_events(jobs):
    for job in jobs:
        assert not job["request_counts"]["failed"]
        if job["request_counts"]["completed"]:
            yield "a job makes progress"
        if job["estimated_completion_at"]:
            yield "it has a finishing time"
        if job["usage"] and job["usage"]["input_tokens_details"]["cached_tokens"] > 1000:
            yield "it saves reading a document"


async def test_a_port_that_is_taken_is_a_plain_error(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        async with demo(tmp_path, "--port", port) as process:
            errors = (await process.communicate())[1].decode()
    assert process.returncode == 1
    assert port in errors
    assert "Traceback" not in errors
