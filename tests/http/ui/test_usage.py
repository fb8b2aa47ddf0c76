"""The dashboard's usage in Chromium, from a real history."""

import json
import signal
import time
from contextlib import closing

import pytest
import pytest_asyncio
from playwright.async_api import expect

from gateway.telemetry.history.database import Database
from gateway.telemetry.history.usage import DAY, UsageRow, hour_of
from tests.cli.running import pacelane
from tests.harness import chat_config
from tests.http.ui.browsing import ADMIN_KEY, MARKUP, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def gateway(browser, ui_rig):
    """It has been restarted since its last request."""
    keys = {"ops": {"key": ADMIN_KEY, "admin": True}, "tax": {"key": "tax"}, "tax-2": {"key": "tax-2"}}
    config = chat_config(await ui_rig.engine(), keys=keys, floor=1)
    gateway = await ui_rig.serve(config, headers={"authorization": f"Bearer {ADMIN_KEY}"})
    for key, user in (("tax", MARKUP), ("tax", MARKUP), ("tax", "ann"), ("tax-2", "bob")):
        headers = {"authorization": f"Bearer {key}", "x-pacelane-tag": "matter 204"}
        await gateway.chat("chat", max_tokens=20, user=user, headers=headers)
    gateway.send_signal(signal.SIGTERM)
    await gateway.exited()
    await gateway.start()
    return gateway


def requests_in_chart(page):
    return page.locator(".chart", has=page.get_by_role("heading", name="Requests", exact=True)).locator("strong")


async def test_the_latest_requests_outlive_a_restart_with_their_users_and_tags(page, gateway):
    await visit(page, gateway)
    await expect(page.locator("#overview")).to_contain_text("of the last 4")
    await expect(page.locator("#requests tbody tr")).to_have_count(4)
    await page.locator("#requests tbody tr").last.click()
    await expect(page.locator("#requests")).to_contain_text(f"user {MARKUP}")
    await expect(page.locator("#requests")).to_contain_text("tag matter 204")


async def test_a_filter_narrows_the_charts_and_every_grouping(page, gateway):
    await page.set_viewport_size({"width": 360, "height": 800})
    await visit(page, gateway)
    await page.get_by_role("button", name="By user").click()
    for text, requests, users in (("Tax", 3, [MARKUP, "ann"]), ("ax-", 1, ["bob"]), (MARKUP, 2, [MARKUP])):
        await page.locator("#filter").fill(text)
        await expect(requests_in_chart(page)).to_have_text(str(requests))
        await expect(page.locator("#usage tbody td:first-child")).to_have_text(users)
    await expect(page.locator("#usage .scope")).to_have_text(f"Only the user {MARKUP}")
    await expect(page.locator("#requests tbody tr")).to_have_count(2)
    for part in ("html", "#usage", "#usage .scroll"):
        assert await page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth"), part
    await page.locator("#filter").fill("nobody")
    await expect(page.locator(".chart")).to_have_count(0)


async def test_each_period_has_the_commands_total(page, gateway):
    now = time.time()
    edges = [hour_of(now - days * DAY) + hours * 3600 for days in (1, 7, 30) for hours in (-1, 0, 1)]
    with closing(Database.open(gateway.state_dir)) as database:
        database.write(usage=[UsageRow("old", hour, "ops", "chat", "a", 10) for hour in edges])
    await page.set_extra_http_headers({"authorization": f"Bearer {ADMIN_KEY}"})
    await visit(page, gateway, await gateway.status() | {"time": now})
    for period, days in (("7 days", 7), ("30 days", 30), ("24 hours", 1)):
        printed = await pacelane("usage", "--since", now - days * DAY, "--json", "--state-dir", gateway.state_dir)
        await page.get_by_role("button", name=period).click()
        total = sum(row["requests"] for row in json.loads(printed.stdout)["usage"])
        await expect(requests_in_chart(page)).to_have_text(str(total))
