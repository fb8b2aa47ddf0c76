"""llm-comply, which checks replies against the APIs' specifications, on llama.cpp alone and through the gateway.

The engine fails most cases by itself, since it leaves out fields that the schemas require. So the two runs are also
compared on which fields are missing, and on the checks that remain once the schemas' complaints are set aside.
"""

import json
import subprocess

import pytest

from bench.tools import bare_variables
from scripts.models import NAME
from scripts.testing import required
from tests.clients import installed

PACKAGES = {"llm-comply": "0.5.0"}
SERVED = ["openai-chat", "open-responses", "anthropic"]
UNSERVED = ["google-genai", "google-interactions"]  # by llama.cpp and by the gateway
# The cases set neither a seed nor, mostly, a limit. Greedy sampling makes both runs ask the same of the model.
ENGINE_FLAGS = ["--temp", "0", "--n-predict", "64"]
MISSING, MISMATCH = "is a required property", "is not valid under any of the given schemas"


def results(api, url, home):
    """By the id of each case."""
    with required():
        program = installed.from_pypi(PACKAGES).with_name("llm-comply")
    command = [program, "--format", api, "--base-url", f"{url}/v1", "--api-key", "unused", "--model", NAME, "--json"]
    done = subprocess.run(command, env=bare_variables(home), stdout=subprocess.PIPE, timeout=400)
    return {case["id"]: case for case in json.loads(done.stdout)["results"]}


def passed(cases):
    return {name for name, case in cases.items() if case["status"] == "passed"}


def passed_but_for_schemas(cases):
    ran = (case for case in cases.values() if case["status"] != "skipped")
    return {case["id"] for case in ran if all(error.endswith((MISSING, MISMATCH)) for error in case.get("errors", []))}


def missing_fields(cases):
    return {(name, error) for name, case in cases.items() for error in case.get("errors", []) if MISSING in error}


@pytest.mark.parametrize("api", SERVED + UNSERVED)
async def test_nothing_passes_directly_and_fails_through_the_gateway(api, llama_cpp, configure, tmp_path):
    engine = llama_cpp(*ENGINE_FLAGS)
    direct = results(api, engine.url, tmp_path)
    gateway = await configure({"lanes": {"a": {"url": engine.url}}, "routes": {NAME: {"lanes": ["a"]}}})
    relayed = results(api, gateway.url, tmp_path)

    for passing in (passed, passed_but_for_schemas):
        alone, through = passing(direct), passing(relayed)
        print(f"{api}, {passing.__name__}: of {len(direct)}, {len(alone)} directly, {len(through)} through the gateway")
        assert [relayed[name] for name in sorted(alone - through)] == []
        assert alone or api in UNSERVED, "nothing was compared"
    assert missing_fields(relayed) <= missing_fields(direct)
