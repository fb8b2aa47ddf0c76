"""Cache misses on the dashboard, in Chromium."""

import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from gateway.telemetry.changing_prompts import LEAST_MISSES
from tests.harness import chat_config
from tests.harness.misses import ask_with_the_time
from tests.http.ui.browsing import ADMIN_KEY, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def gateway(browser, ui_rig):
    lane = {"url": await ui_rig.engine(), "speed": {"decode": 200, "prefill": 5000}}
    config = chat_config(lane, keys={"ops": {"key": ADMIN_KEY, "admin": True}})
    gateway = await ui_rig.serve(config, headers={"authorization": f"Bearer {ADMIN_KEY}"})
    await gateway.until_state("a", "up")
    return gateway


async def test_the_total_the_cause_and_the_finding_are_shown(page, gateway):
    _, *records = [await ask_with_the_time(gateway, hour) for hour in range(LEAST_MISSES + 1)]
    tokens = [record["cache_miss"]["tokens"] for record in records]
    await visit(page, gateway)

    chart = page.get_by_role("img", name=re.compile("^Read again"))
    await expect(chart).to_have_accessible_name(re.compile(f": {sum(tokens):,} prompt tokens"))
    await expect(page.locator("#usage tbody")).to_contain_text(re.compile(r"K in [\d.]+ m?s"))
    await expect(page.locator("#findings")).to_contain_text("route chat: key ops keeps changing the message at index 1")
    await page.get_by_role("button", name=records[-1]["id"]).click()
    cause = f"{tokens[-1]:,} tokens read again in about .*, as the client changed the message at index 1"
    await expect(page.locator("tr.details")).to_contain_text(re.compile(cause))
