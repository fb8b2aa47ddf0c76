"""The dashboard's history in Chromium. Days of traffic are made by answering the page in the gateway's place."""

import re
from urllib.parse import parse_qs, urlsplit

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.harness import until
from tests.http.ui.browsing import ADMIN_KEY, MARKUP, refresh, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")

NOW = 1_798_216_200  # 2026-12-25 16:30 UTC
HOUR = 3600
COUNTS = {
    "requests": 2000, "errors": 5, "prompt_tokens": 900_000, "completion_tokens": 100_000, "wait": 3.0,
    "floors": 2000, "floors_kept": 1999, "starts": 0, "starts_kept": 0, "judged": 2000, "good": 1000,
    "cache_miss_tokens": 45_000, "cache_miss_seconds": 90.0,
}  # fmt: skip
SMALL = COUNTS | {"prompt_tokens": 10, "completion_tokens": 10}
USAGE = {
    "hour": [{"hour": "2026-12-24T17:00Z"} | COUNTS, {"hour": "2026-12-25T16:00Z"} | COUNTS],
    "day": [{"day": "2026-12-01"} | COUNTS],
    "key": [{"key": None} | SMALL, {"key": MARKUP * 4} | COUNTS],
    "user": [{"user": None} | COUNTS],
    "tag": [{"tag": None} | COUNTS],
    "route": [{"route": "chat"} | COUNTS],
    "lane": [{"lane": "only"} | COUNTS],
}
OUTAGES = [
    {"lane": "only", "state": "down", "detail": MARKUP, "began": NOW - 300, "ended": None},
    {"lane": "only", "state": "down", "detail": None, "began": NOW - 30 * HOUR, "ended": NOW - 22.5 * HOUR},
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def gateway(browser, ui_rig):
    config = {
        "lanes": {"only": await ui_rig.engine(), "mortal": await ui_rig.engine()},
        "routes": {"chat": {"lanes": ["only"], "floor": 1}, "other": {"lanes": ["mortal"]}},
        "keys": {"ops": {"key": ADMIN_KEY, "admin": True, "quota": {"tokens": 5000, "per": "month"}}},
    }
    gateway = await ui_rig.serve(config, headers={"authorization": f"Bearer {ADMIN_KEY}"})
    await gateway.until_status(lambda now: [lane["state"] for lane in now["lanes"]] == ["up", "up"])
    return gateway


async def visit_with_history(page, gateway, **fields):
    """Gives the queries that the page sends for usage, as it sends them."""
    queries = []

    async def answer(route):
        queries.append({name: values[0] for name, values in parse_qs(urlsplit(route.request.url).query).items()})
        await route.fulfill(json={"usage": USAGE[queries[-1]["by"]]})

    await page.route("**/admin/usage?*", answer)
    await page.route("**/admin/outages?*", lambda route: route.fulfill(json={"outages": OUTAGES}))
    await visit(page, gateway, await gateway.status() | {"time": NOW} | fields)
    await expect(chart(page, "Tokens")).to_be_visible()
    return queries


def chart(page, title):
    return page.get_by_role("figure").filter(has=page.get_by_role("heading", name=title, exact=True))


async def test_a_real_request_and_a_real_outage_are_shown_until_the_key_is_forgotten(page, gateway, ui_rig):
    await gateway.record(await gateway.chat("chat", max_tokens=20))
    await ui_rig.engines[1].kill()
    await gateway.chat("other")

    async def both_are_kept():
        usage, outages = await gateway.get("/admin/usage?by=route"), await gateway.get("/admin/outages")
        return len(usage.json["usage"]) == 2 and outages.json["outages"]

    await until(both_are_kept)
    await visit(page, gateway)
    await expect(chart(page, "Requests").get_by_role("img")).to_have_accessible_name(re.compile("1 served, 1 with"))
    await expect(chart(page, "Tokens")).to_contain_text("20 completion")
    await expect(page.locator("#usage tbody")).to_contain_text("ops")
    await expect(page.locator(".quotas li")).to_have_text(re.compile(r"ops\d+ of 5,000 tokens this monthrenews in \d"))
    await expect(page.locator("#outages .outages")).to_contain_text(re.compile("mortal.*since"))

    await page.get_by_role("button", name="Forget key").click()
    assert "mortal" not in await page.content()


async def test_each_hour_has_its_place_and_a_miss_is_never_rounded_away(page, gateway):
    await visit_with_history(page, gateway)
    bars = chart(page, "Floors kept").locator("g")
    await expect(bars).to_have_text(["24 Dec 17:00: 1,999 kept, 1 missed", "25 Dec 16:00: 1,999 kept, 1 missed"])
    assert [await bar.locator("rect").first.get_attribute("x") for bar in await bars.all()] == ["1", "24"]
    await expect(page.locator(".chart strong")).to_have_text(["2M", "4,000", "90K in 3 min", "99.9%", "–", "50%"])


async def test_the_period_and_the_grouping_can_be_chosen_and_status_does_not_ask_again(page, gateway):
    queries = await visit_with_history(page, gateway)
    names = page.locator("#usage tbody td:first-child")
    await expect(names).to_have_text([MARKUP * 4, "no key"])
    await page.get_by_role("button", name="By lane").click()
    await expect(names).to_have_text(["only"])
    for _ in range(3):
        async with page.expect_response("**/admin/status"):
            await refresh(page)
    assert len(queries) == 6

    await page.get_by_role("button", name="30 days").click()
    await expect(chart(page, "Requests").locator("g")).to_have_text(["1 Dec: 1,995 served, 5 with an error"])
    assert {"by": "day", "since": str(NOW - 30 * 24 * HOUR)} in queries


async def test_outages_show_their_return_and_count_only_their_time_in_the_period(page, gateway):
    await visit_with_history(page, gateway)
    await expect(page.locator(".outages li")).to_have_text(
        [f"onlydownsince 16:25:00, for 5 min so far{MARKUP}", "onlydownfrom 24 Dec 10:30:00 to 18:00:00 (7 h 30 min)"]
    )
    await expect(page.locator(".timelines").get_by_role("img")).to_have_accessible_name("only: 2 outages, 1 h 35 min")


async def test_quotas_and_the_historys_problem_are_shown_and_fit_a_phone(page, gateway):
    await page.set_viewport_size({"width": 390, "height": 800})
    quota = {"key": MARKUP * 4, "tokens": 1000, "per": "day", "spent": 1200, "renews": NOW + 7.5 * HOUR}
    await visit_with_history(page, gateway, quotas=[quota], history={"problem": "The disk is full."})
    await expect(page.locator("#usage .notice")).to_have_text("The disk is full.")
    await expect(page.locator(".quotas li")).to_have_text(
        f"{MARKUP * 4}spent1,200 of 1,000 tokens todayrenews in 7 h 30 min"
    )
    for part in ("html", "#usage", "#usage .scroll", "#outages"):
        assert await page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth"), part


async def test_figures_that_may_be_short_say_so(page, gateway):
    quota = {"key": "tax", "tokens": 1000, "per": "day", "spent": 200, "renews": NOW + HOUR, "incomplete": True}
    await visit_with_history(page, gateway, quotas=[quota])
    await expect(page.locator(".quotas li")).to_contain_text("at least 200 of 1,000 tokens")
    await page.route("**/admin/usage?*", lambda route: route.fulfill(json={"usage": [], "incomplete": True}))
    await page.get_by_role("button", name="7 days").click()
    await expect(page.locator("#usage .notice")).to_contain_text("may be too low")


async def test_a_failed_reading_says_why_and_leaves_no_other_periods_figures(page, gateway):
    await visit_with_history(page, gateway)
    failure = {"error": {"message": "The file is damaged."}}
    await page.route("**/admin/usage?*", lambda route: route.fulfill(status=503, json=failure))
    await page.get_by_role("button", name="7 days").click()
    await expect(page.locator("#usage .notice")).to_contain_text("The file is damaged.")
    await expect(page.locator(".chart")).to_have_count(0)
