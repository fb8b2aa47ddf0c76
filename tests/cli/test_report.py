"""`pacelane report`, whose table must be safe to publish."""

import csv
import io
import signal

import msgspec
import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.runtime.profiles import FORMAT_VERSION, About, Saved

SAMPLES = [(1, 500, 0.02, 100), (4, 2000, 0.04, 100)]


@pytest.fixture
def save(tmp_path):
    (tmp_path / "profiles").mkdir()

    def save(model="m", gpus=None, samples=SAMPLES, **fields):
        about = About("volta:8081", model, "llama.cpp", "Q4_K_M", gpus, 32768)
        saved = Saved(FORMAT_VERSION, "identity", 0, about, count=7, samples=samples, **fields)
        folder = tmp_path / "profiles"
        (folder / f"{len(list(folder.iterdir()))}.json").write_bytes(msgspec.json.encode(saved))

    return save


def report(folder, *arguments):
    return CliRunner().invoke(main, ["report", "--state-dir", str(folder), *arguments])


def rows(folder):
    result = report(folder, "--format", "csv")
    assert result.exit_code == 0, result.output
    return list(csv.DictReader(io.StringIO(result.stdout)))


def test_a_row_has_what_was_measured(save, tmp_path):
    save("qwen", ["V100", "V100", "T4"], prefills=[[0.01], [0.001, 0.002, 0.009], []], joules=900, metered=200)

    assert rows(tmp_path) == [
        {
            "model": "qwen", "quantization": "Q4_K_M", "engine": "llama.cpp", "gpus": "2 x V100 + 1 x T4",
            "context": "32768", "decode_tok_s": "50.0", "decode_at_tokens": "500", "prefill_tok_s": "500",
            "most_streams": "4", "total_tok_s": "100.0", "joules_per_token": "4.5", "samples": "7",
        }
    ]  # fmt: skip


def test_what_was_not_measured_is_left_blank(save, tmp_path):
    save(gpus=[], samples=[(2, 500, 0.02, 100), (8, 500, 0.05, 1)])
    save("never run", samples=[])

    (row,) = rows(tmp_path)

    assert (row["gpus"], row["most_streams"]) == ("CPU", "2")
    assert row["decode_tok_s"] == row["prefill_tok_s"] == row["joules_per_token"] == ""


@pytest.mark.parametrize(
    ("model", "public"),
    [
        ("/home/secret/models/qwen.gguf", "qwen.gguf"),
        (r"C:\Users\secret\qwen.gguf", "qwen.gguf"),
        ("/srv/secret/Qwen3-30B/", "Qwen3-30B"),
        ("secret.example:5000/team/qwen3:30b", "qwen3:30b"),
        ("https://secret.example/qwen.gguf?token=secret/1", "qwen.gguf"),
        ("http://secret.example:8080", ""),
        ("/secret/hub/models--Qwen--Qwen3-30B/snapshots/0a1b", "Qwen3-30B"),
        ("qwen3.5@192.0.2.7:8080", "qwen3.5@"),
    ],
)
def test_no_host_address_or_path_is_shown(save, tmp_path, model, public):
    save(model)

    assert rows(tmp_path)[0]["model"] == public
    assert not any(word in report(tmp_path).stdout for word in ("secret", "volta", "192.0", str(tmp_path)))


@pytest.mark.parametrize("name", ["=1+1", "+SUM(A1)", "-2", "@a", "\t=1", " =1", "3.10", "1e5", "1-2", "TRUE"])
def test_names_stay_text_in_a_spreadsheet(save, tmp_path, name):
    save(name)

    assert rows(tmp_path)[0]["model"] == f"'{name.strip()}"


def test_names_stay_in_their_markdown_cell(save, tmp_path):
    save("a|b\n<i>[c]")

    header, rule, row = report(tmp_path).stdout.splitlines()

    assert row.startswith(r"| a\|b\<i\>\[c\] | Q4_K_M") and len(header) == len(rule) == len(row)


def test_a_damaged_profile_is_passed_over_and_none_at_all_is_explained(save, tmp_path):
    (tmp_path / "profiles/damaged.json").write_text("{")
    for folder in (tmp_path, tmp_path / "absent"):
        result = report(folder)
        assert result.exit_code == 1 and "No lane has been measured" in result.stderr

    save()
    assert len(rows(tmp_path)) == 1


async def test_what_a_gateway_measured_is_reported(engines, serve):
    engine = await engines(model="/models/small.gguf")
    hosts = {"localhost": {"gpus": {"0-1": "Tesla T4"}}}
    gateway = await serve({"hosts": hosts, "lanes": {"a": {"url": engine, "gpus": [0, 1]}}})
    assert (await gateway.chat("/models/small.gguf", max_tokens=200)).whole
    gateway.process.send_signal(signal.SIGTERM)
    await gateway.exited()

    (row,) = rows(gateway.state_dir)

    assert (row["model"], row["engine"], row["gpus"]) == ("small.gguf", "llama.cpp", "2 x Tesla T4")
    assert float(row["decode_tok_s"]) > 0 and int(row["samples"]) > 0
