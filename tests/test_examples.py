"""The files in examples/ are valid, and raise the findings that their headers name."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
FINDINGS = {
    "volta-legal.yaml": {("below_floor", "reviewer")},
    "nine-v100s.yaml": {("kernel_unsupported", "large"), ("experts_unknown", "large")},
    "mining-cards.yaml": {("experts_unknown", "bolt"), ("experts_unknown", "bolt-p100")},
    "offloaded-experts.yaml": {("shared_gpu", "daily"), ("shared_gpu", "coder")},
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.name)
def test_an_example_is_valid_and_raises_what_its_header_says(path):
    result = CliRunner().invoke(main, ["check", "--config", str(path), "--offline", "--json"])

    assert result.exit_code == 0, result.output
    assert {(each["code"], each["lane"]) for each in json.loads(result.stdout)["findings"]} == FINDINGS[path.name]
    header = path.read_text().partition("\n\n")[0]
    assert all(code in header for code, _ in FINDINGS[path.name])
