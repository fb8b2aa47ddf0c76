"""Every code that can reach the page has words there."""

import ast
import re
from pathlib import Path

import pytest
from playwright.async_api import expect

import gateway as package
from gateway.domain import Code, MissCause, PauseCause
from gateway.jobs.nouns import Status
from gateway.telemetry.record import CANCELLED, OK, PAUSED
from tests.http.ui.browsing import card, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")

SOURCE = Path(package.__file__).parent
CODE = re.compile("[a-z]+(_[a-z]+)+")


def error_codes():
    """Those that the source gives to a refusal, and those that the API's table of errors lists."""
    files = (path for path in SOURCE.rglob("*.py") if "simulator" not in path.parts)
    texts = (text for path in files if "efusal(" in (text := path.read_text()))
    calls = (node for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call))
    refusals = (call for call in calls if ast.unparse(call.func).split(".")[-1] in ("Refusal", "refusal"))
    given = {each.value for call in refusals for each in call.args[1:2] if isinstance(each, ast.Constant)}
    cells = re.findall(r"^\| [45]\d\d[^|]*\|([^|]*)", (SOURCE.parent / "docs/api.md").read_text(), re.MULTILINE)
    return given | set(re.findall(r"`(\w+)`", "".join(cells)))


async def test_every_code_has_words(page, gateway):
    codes = {
        "CAUSES": set(Code),
        "PAUSE_CAUSES": set(PauseCause),
        "MISS_CAUSES": set(MissCause) - {MissCause.CHANGED},  # which has a sentence of its own
        "OUTCOMES": {OK, CANCELLED, PAUSED},  # any other is a lane's fault, in words already
        "JOB_STATES": set(Status),
        "ERRORS": error_codes(),
    }
    await visit(page, gateway)
    words = await page.evaluate("import('./ui/codes.js').then((tables) => JSON.parse(JSON.stringify(tables)))")

    assert {"queue_timeout", "client_too_slow"} <= codes["ERRORS"]
    assert {table: missing for table, its in codes.items() if (missing := its - words[table].keys())} == {}
    assert not CODE.search(str([list(words[table].values()) for table in codes]))


async def test_failures_and_reserves_are_told_in_words(page, gateway):
    record = await gateway.record(await gateway.chat("chat"))
    async with gateway.running("chat", max_tokens=30_000):
        status = await gateway.status()
    status["lanes"][0]["streams"][0]["reserve"] = -9.29
    errors = ("queue_timeout", "code_of_a_later_release")
    status["requests"] = [record | {"id": code[0], "status": 503, "error": code} for code in errors]
    await visit(page, gateway, status)

    await expect(page.locator(".verdict")).to_contain_text("waited too long, code of a later release")
    await expect(page.locator("tr.request .tag")).to_have_text(["waited too long", "code of a later release"])
    await expect(card(page, "narrow").locator(".stream")).to_have_attribute("title", re.compile("9.3 s behind its"))
