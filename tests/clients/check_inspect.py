"""Inspect, which sends an evaluation's samples as a job when it is given `--batch`."""

import json
import subprocess

import pytest

from bench.tools import bare_variables
from scripts.testing import required
from tests.clients import installed
from tests.harness import chat_config, jobs

PACKAGES = {"inspect-ai": "0.3.299", "openai": "3.76.1"}
COUNTRIES = ["France", "Japan", "Italy", "Egypt"]
TASK = f"""
from inspect_ai import Task, task
from inspect_ai.dataset import Sample

@task
def capitals():
    return Task([Sample(f"What is the capital of {{country}}?") for country in {COUNTRIES}])
"""


@pytest.mark.parametrize("endpoint", ["/v1/chat/completions", "/v1/responses"])
async def test_an_evaluation_runs_as_one_job(endpoint, llama_cpp, serve, tmp_path):
    with required():
        inspect = installed.from_pypi(PACKAGES).with_name("inspect")
    gateway = await serve(chat_config({"url": llama_cpp().url}))
    await jobs.until_store(gateway)
    (tmp_path / "capitals.py").write_text(TASK)
    (tmp_path / "batch.json").write_text(json.dumps({"size": len(COUNTRIES), "send_delay": 60, "tick": 0.5}))
    flags = {
        "--model": "openai/chat",
        "--model-base-url": f"{gateway.url}/v1",
        "-M": f"responses_api={endpoint == '/v1/responses'}",
        "--batch": "batch.json",
        "--max-tokens": "16",
        "--log-format": "json",
        "--display": "plain",
    }
    command = [inspect, "eval", "capitals.py", *(part for flag in flags.items() for part in flag)]
    variables = bare_variables(tmp_path) | {"OPENAI_API_KEY": "unused"}

    subprocess.run(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, timeout=300, check=True)

    [log] = [json.loads(path.read_text()) for path in tmp_path.glob("logs/*_capitals_*.json")]
    assert log["status"] == "success", log["error"]
    [job] = (await gateway.get("/v1/batches")).json["data"]
    assert (job["status"], job["endpoint"]) == ("completed", endpoint)
    assert job["request_counts"] == {"total": len(COUNTRIES), "completed": len(COUNTRIES), "failed": 0}
    outputs = [sample["output"] for sample in log["samples"]]
    assert len(outputs) == len(COUNTRIES) and all(output["completion"] for output in outputs)
    assert sum(output["usage"]["output_tokens"] for output in outputs) == job["usage"]["output_tokens"]
