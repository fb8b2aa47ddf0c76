"""NVIDIA's load tool, AIPerf, with more clients than the engine has slots."""

import json
import subprocess

import pytest
from huggingface_hub import snapshot_download

from bench import tools
from scripts import cache, models
from scripts.testing import required
from tests.harness import chat_config, until

REQUESTS, CLIENTS, TOKENS = 12, 4, 20


def download_tokenizer(directory):
    snapshot_download(
        models.REPOSITORY, local_dir=directory, allow_patterns=["*.json", "merges.txt"], ignore_patterns=["*/*"]
    )


@pytest.mark.parametrize("streaming", [["--streaming"], []], ids=["streamed", "whole"])
async def test_every_request_succeeds_and_both_sides_count_the_same(streaming, llama_cpp, serve, tmp_path):
    with required():
        aiperf = tools.environment("aiperf") / "bin/aiperf"
    tokenizer = cache.entry(f"models/{models.NAME}-tokenizer", download_tokenizer)
    gateway = await serve(chat_config({"url": llama_cpp().url}))
    flags = {
        "--url": gateway.url,
        "--model": "chat",
        "--endpoint-type": "chat",
        "--tokenizer": tokenizer,
        "--concurrency": CLIENTS,
        "--request-count": REQUESTS,
        "--isl": 24,
        "--osl": TOKENS,
        "--extra-inputs": "ignore_eos:true",
        "--random-seed": 1,
        "--workers-max": 1,
        "--record-processors": 1,
        "--ui": "none",
        "--artifact-dir": tmp_path / "aiperf",
    }
    # Unless told not to, it looks for GPU exporters on ports that are not this test's.
    switches = ["--no-gpu-telemetry", "--no-server-metrics", "--use-server-token-count", *streaming]
    command = [aiperf, "profile", *(str(part) for flag in flags.items() for part in flag), *switches]
    variables = tools.bare_variables(tmp_path) | {"HF_HUB_DISABLE_TELEMETRY": "1"}

    subprocess.run(command, cwd=tmp_path, env=variables, stdin=subprocess.DEVNULL, timeout=400, check=True)

    results = json.loads((tmp_path / "aiperf/profile_export_aiperf.json").read_text())
    assert not results["error_summary"]
    assert results["request_count"]["avg"] == REQUESTS
    assert results["output_sequence_length"]["min"] == results["output_sequence_length"]["max"] == TOKENS

    async def all_counted():
        return await gateway.metric("pacelane_requests_total", code="ok") == REQUESTS

    await until(all_counted)
    assert await gateway.metric("pacelane_tokens_total", kind="completion") == REQUESTS * TOKENS
    assert await gateway.metric("pacelane_queue_wait_seconds_count") > 0
