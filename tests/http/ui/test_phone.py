"""The dashboard on a phone: a narrow screen, and a finger in place of a pointer."""

import time

import pytest
from playwright.async_api import expect

from tests.http.ui.browsing import ADMIN_KEY, MARKUP, refresh, visit
from tests.http.ui.test_requests import CUT_OFF

pytestmark = pytest.mark.asyncio(loop_scope="session")

KEYS = [f"open-webui-for-the-litigation-department-of-the-office-in-{city}" for city in ("leeds", "london")]


@pytest.fixture
def screen():
    return {"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}


async def test_long_key_names_are_shown_to_their_ends(page, gateway):
    async def with_long_keys(route):
        answer = await (await route.fetch()).json()
        answer["usage"] = [row | {"key": key} for row in answer["usage"] for key in KEYS]
        await route.fulfill(json=answer)

    await gateway.record(await gateway.chat("chat"))
    quota = {"per": "day", "tokens": 1000, "spent": 10, "renews": time.time() + 60}
    await page.set_extra_http_headers({"authorization": f"Bearer {ADMIN_KEY}"})
    await page.route("**/admin/usage?*", with_long_keys)
    await visit(page, gateway, await gateway.status() | {"quotas": [quota | {"key": key} for key in KEYS]})

    for part in (".breakdown", ".quotas"):
        await expect(page.locator(part)).to_contain_text("london")
        assert await page.locator(part).evaluate(CUT_OFF) == []


async def test_the_request_of_a_pasted_id_is_in_sight(page, gateway):
    record = await gateway.record(await gateway.chat("chat"))
    await visit(page, gateway)
    await page.get_by_role("searchbox").fill(record["id"])

    await expect(page.locator("tr.request")).to_have_count(1)
    await expect(page.locator("tr.request")).to_be_in_viewport(ratio=1)


async def test_the_list_goes_on_after_a_row_is_closed(page, gateway):
    await gateway.record(await gateway.chat("chat"))
    await visit(page, gateway)
    await page.locator(".disclosure").first.tap()
    await expect(page.locator("#requests")).to_contain_text("Held still")
    await page.locator(".disclosure").first.tap()
    await gateway.record(await gateway.chat(MARKUP))
    await refresh(page)

    await expect(page.locator("tr.request").first).to_contain_text(MARKUP)
