"""The queue and the table of requests: reasons, finding a request, and small screens."""

import asyncio
import re

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.harness import Client
from tests.http.ui.browsing import MARKUP, card, refresh, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_stream_is_shown_against_its_floor_and_a_waiter_with_its_reason(page, gateway):
    await visit(page, gateway)
    async with gateway.stream("chat", max_tokens=30_000) as running:
        await running.read(20)
        waiter = asyncio.create_task(gateway.chat("chat", max_tokens=20))
        await gateway.until_queued(1)
        await refresh(page)
        await expect(page.locator("#queue")).to_contain_text("narrow: 1 of 1 slots are taken")
        await expect(page.locator("#queue")).to_contain_text("No free slot")
        await expect(card(page, "narrow").get_by_role("listitem")).to_have_text(re.compile(r"chat[\d.]+ / 2$"))
        await expect(card(page, "narrow").get_by_role("img")).to_have_accessible_name(re.compile("1 stream.*Floor 2"))
    reply = await waiter
    await refresh(page)

    row = page.get_by_role("button", name=reply.headers["x-request-id"])
    await row.press("Enter")
    await expect(page.get_by_role("row").filter(has=row)).to_contain_text(re.compile("floor kept.*No free slot"))
    await expect(page.locator(".details")).to_contain_text("1 of 1 slots are taken")
    await expect(page.locator("#queue")).to_contain_text(re.compile("Nothing is waiting.*No free slot"))

    await gateway.chat(MARKUP)
    async with page.expect_response("**/admin/status"):
        await refresh(page)
    await expect(page.locator(".request").first).to_contain_text("No free slot")
    await page.keyboard.press("Escape")
    await row.blur()
    await refresh(page)
    await expect(page.locator(".request").first).to_contain_text(MARKUP)


async def test_paused_work_shows_in_the_queue_and_then_in_its_record(page, gateway):
    await visit(page, gateway)
    low = {"x-pacelane-priority": "low", "x-pacelane-floor": "0"}
    async with gateway.running("chat", max_tokens=100, headers=low) as batch:
        async with gateway.running("chat", max_tokens=5000):
            await refresh(page)
            await expect(page.locator("#queue")).to_contain_text(re.compile(r"Paused after \d+ token"))
            await expect(page.locator("#queue")).to_contain_text("Paused for a request on chat (key ops)")
            await expect(card(page, "narrow")).to_contain_text("Paused")
            await page.get_by_role("searchbox").fill(batch.headers["x-request-id"])
            await expect(page.locator(".unfinished")).to_contain_text(re.compile("paused.*for a request on chat"))
            await page.get_by_role("searchbox").fill("")
        assert (await batch.read()).whole
    await gateway.record(batch)
    await refresh(page)
    row = page.locator("tr.request", has=page.get_by_text("paused", exact=True))
    await expect(row).not_to_contain_text(re.compile("continued|→"))
    await expect(row.locator(".why")).to_have_text("Paused for more urgent work")
    await row.click()
    await expect(page.locator("tr.details")).to_contain_text("Paused for a request on chat (key ops)")
    await expect(page.locator("tr.details")).to_contain_text("paused for more urgent work")
    await expect(page.locator("tr.details")).to_contain_text("read again")


async def test_a_record_says_for_whom_it_restarted_and_why_it_could_not_resume(page, gateway):
    record = await gateway.record(await gateway.chat("chat"))
    last = record["attempts"][0] | {"way": "restart", "why_not_resumed": "its format is constrained"}
    first = last | {"outcome": "paused", "pause_cause": "priority", "paused_for": "req_ann", "restarted": True}
    record |= {"attempts": [first, last | {"resumes": True}], "pauses": 1, "restarts": 1}
    await visit(page, gateway, await gateway.status() | {"requests": [record]})
    await page.locator("tr.request", has=page.get_by_text("restarted", exact=True)).click()
    await expect(page.locator("tr.details")).to_contain_text("Paused for req_ann, and restarted.")
    await expect(page.get_by_text("Could not be resumed, as its format is constrained.")).to_have_count(1)


def waiter(number, lanes):
    message = "one more stream would leave 34.9 tok/s, under a floor of 40, which is another stream's"
    reasons = [{"lane": f"lane-{n}", "code": "speed", "message": message} for n in range(lanes)]
    terms = {"route": "drafter", "key": "litigation-team", "priority": "normal", "floor": 40, "late": False}
    return terms | {"id": f"req_{number}", "waited": 2, "paused": None, "cause": "speed", "reasons": reasons}


async def test_all_of_a_waiters_reasons_can_be_opened(page, gateway):
    status = await gateway.status() | {"queued": 2, "queue": [waiter(1, 9), waiter(2, 9)], "requests": []}
    await visit(page, gateway, status)
    first, second = await page.locator(".waiters > li").all()
    await first.get_by_role("button", name="Show all 9 reasons").press("Enter")
    await expect(first.locator(".reasons li")).to_have_count(9)
    await expect(second).not_to_contain_text("lane-8")
    await first.get_by_role("button", name="Show fewer reasons").press("Enter")
    await expect(first).not_to_contain_text("lane-8")


CUT_OFF = """section => [...section.querySelectorAll("td, .scroll, .line")]
    .filter((each) => each.scrollWidth > each.clientWidth + 1 || each.getBoundingClientRect().right > innerWidth)
    .map((each) => each.textContent)"""


@pytest.mark.parametrize("width", [1280, 1000, 390])
async def test_no_figure_of_a_request_is_cut_off_and_several_waiters_show(page, gateway, width):
    record = await gateway.record(await gateway.chat("chat"))
    attempt = record["attempts"][0] | {"model": "Qwen3.6-35B-A3B-Instruct-UD-Q4_K_XL.gguf"}
    attempts = [attempt | {"lane": "volta-drafting-a"}, attempt | {"lane": "volta-drafting-b", "continues": True}]
    record |= {"attempts": attempts, "chosen": "long-drafter", "wait_cause": "stall", "pauses": 2, "start_kept": False}
    queue = [waiter(number, 6) for number in range(6)]
    await page.set_viewport_size({"width": width, "height": 800})
    await visit(page, gateway, await gateway.status() | {"queued": 6, "queue": queue, "requests": [record]})
    await page.locator(".disclosure").click()
    await expect(page.locator("tr.details")).to_be_visible()

    assert await page.locator("#requests").evaluate(CUT_OFF) == []
    assert await page.locator("#queue").evaluate(CUT_OFF) == []
    assert await page.evaluate("document.documentElement.scrollWidth") <= width
    frame = await page.locator("#queue .scroll").bounding_box()
    third = await page.locator(".waiters > li").nth(2).bounding_box()
    assert third["y"] + third["height"] <= frame["y"] + frame["height"]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def old(gateway):
    """The record of a request that is no longer among those in the status."""
    record = await gateway.record(await gateway.chat(MARKUP, headers={"x-request-id": "Draft/7?v=<b>#1"}))
    for _ in range(50):
        await gateway.chat("chat", max_tokens=1)
    await gateway.until_status(lambda now: all(each["id"] != record["id"] for each in now["requests"]))
    return record


async def test_a_past_request_is_found_by_any_of_its_ids(page, gateway, old):
    await visit(page, gateway)
    for field in ("id", "reply_id", "client_id"):
        await page.get_by_role("searchbox").fill("no-such-id")
        await expect(page.locator("#requests")).to_contain_text("No request matches")
        await page.evaluate("scrollTo(0, document.body.scrollHeight)")
        await page.get_by_role("searchbox").fill(f" {old[field]} ")
        await expect(page.locator(".disclosure")).to_be_in_viewport()
        await expect(page.locator(".disclosure")).to_have_accessible_name(re.compile(old["id"]))
    await page.locator(".disclosure").click()
    await expect(page.locator("tr.details")).to_contain_text(f"client's id {old['client_id']}")


async def test_a_model_is_chosen_and_its_requests_come_from_the_history(page, gateway, old):
    await visit(page, gateway)
    await page.get_by_label("Model", exact=True).select_option(MARKUP)
    await expect(page.get_by_role("button", name=old["id"])).to_be_visible()
    await expect(page.locator("tr.request", has_not_text=MARKUP)).to_have_count(0)
    await page.get_by_label("Model", exact=True).select_option(label="All models")
    await expect(page.locator("tr.request")).to_have_count(12)


async def test_a_request_is_found_while_it_waits_or_runs_and_then_as_a_record(page, gateway):
    await visit(page, gateway)
    async with gateway.running("chat", max_tokens=30_000) as running:
        waiting = asyncio.create_task(gateway.chat("chat", max_tokens=1, headers={"x-request-id": "job-7"}))
        await gateway.until_queued(1)
        await running.read(1)
        waiting_id = (await gateway.status())["queue"][0]["id"]
        await refresh(page)
        for name, words in (
            (waiting_id, "waiting.*No free slot"),
            (running.events[0]["id"], "running.*narrow"),
            ("job-7", "waiting.*No free slot"),
            (running.headers["x-request-id"], "running.*narrow"),
        ):
            await page.get_by_role("searchbox").fill(name)
            await expect(page.locator("#requests .unfinished li")).to_have_text(re.compile(words))
    await waiting
    await refresh(page)
    await expect(page.locator("tr.request")).to_contain_text("client left")


async def test_a_search_that_fails_is_not_taken_for_one_that_found_nothing(page, gateway):
    await visit(page, gateway)
    await page.route(re.compile("/admin/requests"), lambda route: route.abort())
    await page.get_by_role("searchbox").fill("req_unknown")
    await expect(page.locator("#requests")).to_contain_text("Could not search the history. The connection failed.")
    await expect(page.locator("#requests")).not_to_contain_text("No request matches")


async def test_outside_work_shows_on_its_lane_and_in_the_requests_beside_it(page, gateway, ui_rig):
    async with Client(ui_rig.engines[1].url) as outsider, outsider.running(MARKUP, max_tokens=30_000):
        async with gateway.running(MARKUP, max_tokens=30_000) as ours:
            await gateway.until_status(lambda now: now["lanes"][1]["outside_streams"] == 1)
            await visit(page, gateway)
            await expect(card(page, MARKUP)).to_contain_text("1 stream from outside the gateway")
            await expect(card(page, MARKUP)).to_contain_text("Slots2/8")
            await expect(card(page, "narrow")).not_to_contain_text("outside")
        await refresh(page)
        await expect(card(page, MARKUP).locator("header")).to_contain_text("running")
    await page.get_by_role("button", name=ours.headers["x-request-id"]).click()
    await expect(page.locator("tr.details")).to_contain_text("Up to 1 stream from outside the gateway ran beside it.")
