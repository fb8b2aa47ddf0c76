"""examples/review_folder.py, run as its first lines say."""

import asyncio
import csv
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bench.tools import bare_variables
from gateway.simulator import Fault
from tests.harness import jobs

SCRIPT = Path(__file__).parents[1] / "examples/review_folder.py"


def answer(body):
    document, question = re.search(r"<document>\n(.*)\n</document>\n\n(.*)", body["messages"][0]["content"]).groups()
    return f"{document} / {question}"


@pytest.fixture
async def engine(engines):
    return await engines(answer=answer)


@pytest.fixture
async def review(engine, front, tmp_path):
    """`await review(documents, *flags)` gives the ended process, and the table's rows if it wrote any."""
    gateway = await front(engine)
    await jobs.until_store(gateway)
    folder, table = tmp_path / "contracts", tmp_path / "review.csv"
    folder.mkdir()
    (folder / "questions.txt").write_bytes(b"\xef\xbb\xbfWho?\r\n\r\nWhen?\r\n")
    variables = bare_variables(tmp_path) | {"OPENAI_BASE_URL": f"{gateway.url}/v1", "OPENAI_API_KEY": "unused"}

    async def review(documents, *flags):
        for name, text in documents.items():
            (folder / name).write_text(text, encoding="utf-8")
        table.unlink(missing_ok=True)
        command = [sys.executable, SCRIPT, folder, folder / "questions.txt", table, "--model", "chat", *flags]
        ended = await asyncio.to_thread(
            subprocess.run, command, env=variables, capture_output=True, text=True, timeout=90
        )
        return ended, table.exists() and list(csv.reader(table.read_text("utf-8-sig").splitlines()))

    return review


async def test_each_answer_is_in_its_cell_as_text(review):
    ended, rows = await review({"lease.txt": 'Zoë, "tenant"', "=sum.md": "=1+1", "scan.pdf": "%PDF"})

    assert ended.returncode == 0, ended.stderr
    assert rows == [
        ["Document", "Who?", "When?"],
        ["'=sum.md", "'=1+1 / Who?", "'=1+1 / When?"],
        ["lease.txt", 'Zoë, "tenant" / Who?', 'Zoë, "tenant" / When?'],
    ]
    assert "scan.pdf" in ended.stderr


async def test_a_cell_with_no_answer_says_so_and_the_job_can_be_come_back_to(review, engine):
    engine.fault = Fault("status", status=400, message="Too long.", marker="When?")
    ended, rows = await review({"b.txt": "Deed"})
    assert ended.returncode == 1 and rows[1][1] == "Deed / Who?" and re.match("NO ANSWER: .*Too long", rows[1][2])

    _, later = await review({"a.txt": "Will"}, "--job", re.search(r"--job (\S+)", ended.stdout)[1])

    assert later[1:] == [["a.txt", *["NO ANSWER: It was not run."] * 2], rows[1]]


async def test_an_unknown_model_is_named(review):
    ended, rows = await review({"a.txt": "Will"}, "--model", "nonesuch")

    assert ended.returncode == 1 and "The job was refused" in ended.stderr and not rows
