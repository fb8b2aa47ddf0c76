"""The jobs: what is shown of each, and cancelling one."""

import re

import pytest
from playwright.async_api import expect

from tests.harness.jobs import ended, lines, submit
from tests.http.ui.browsing import CLIENT_KEY, MARKUP, card, refresh, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")

THREE = 1_700_017_200  # 03:00:00 UTC


def job(name, completed=0, failed=0, total=200, **fields):
    return {
        "id": name,
        "key": "app",
        "models": ["chat"],
        "endpoint": "/v1/chat/completions",
        "status": "in_progress",
        "created_at": THREE - 600,
        "request_counts": {"total": total, "completed": completed, "failed": failed},
        "usage": None,
        "errors": None,
        "estimated_completion_at": None,
        "waiting_for": None,
    } | fields


async def show(page, gateway, jobs):
    """The page is given this list, as it is at each poll. Returns the addresses to which it sends cancellations."""
    cancellations = []

    async def cancel(route):
        cancellations.append(route.request.url.removeprefix(gateway.url))
        jobs[0] |= {"status": "cancelled", "cancelled_at": THREE}
        await route.fulfill(json=jobs[0])

    await page.route("**/admin/jobs", lambda route: route.fulfill(json={"jobs": jobs}))
    await page.route("**/admin/jobs/*/cancel", cancel)
    async with page.expect_response("**/admin/jobs"):
        await visit(page, gateway, await gateway.status() | {"time": THREE})
    return cancellations


def row(page, name):
    return page.get_by_role("listitem", name=name, exact=True)


async def test_jobs_take_no_room_until_there_is_one(page, gateway):
    jobs = []
    await show(page, gateway, jobs)
    link = page.get_by_role("link", name="Jobs")
    await expect(page.locator("#jobs")).to_be_hidden()
    await expect(link).to_be_hidden()
    jobs.append(job("a"))
    await expect(row(page, "a")).to_be_visible()
    await expect(link).to_be_visible()
    jobs.clear()
    await expect(page.locator("#jobs")).to_be_hidden()


async def test_each_state_of_a_job_is_shown_as_text_and_fits_a_phone(page, gateway):
    usage = {"input_tokens": 400_000, "input_tokens_details": {"cached_tokens": 300_000}}
    errors = {"data": [{"line": 7, "message": MARKUP}, {"line": None, "message": "Another"}]}
    jobs = [
        job("running", 196, 3, usage=usage, estimated_completion_at=THREE + 5400),
        job("waiting", key=MARKUP, models=[MARKUP, "x" * 200, "c", "d"], waiting_for=f"{MARKUP} {'y' * 200}"),
        job("new", total=0, status="validating", key=None, models=[]),
        job("bad", total=0, status="failed", failed_at=THREE - 599, errors=errors),
        job("done", 200, status="completed", completed_at=THREE - 300),
        job("old", 50, status="expired", expired_at=THREE - 400),
    ]
    await show(page, gateway, jobs)
    expected = {
        "running": [
            "chat",
            "app",
            "199 of 200 lines",
            "3 failed",
            "99%",
            "04:30:00 in about 1 h 30 min",
            "300,000 (75%",
        ],
        "waiting": [f"{MARKUP} · waiting", "c and 1 more", f"{MARKUP} yyy", "not known yet"],
        "new": ["checking"],
        "bad": [f"Line 7 · {MARKUP} · 1 more error"],
        "done": ["100%", "02:55:00 after 5 min"],
    }
    for name, texts in expected.items():
        for text in texts:
            await expect(row(page, name)).to_contain_text(text)
    await expect(row(page, "running").get_by_role("progressbar")).to_have_attribute("aria-valuenow", "199")
    await expect(page.get_by_role("button", name="Cancel")).to_have_count(3)
    await expect(row(page, "old")).to_be_hidden()
    await page.get_by_role("button", name="Show all 6 jobs").click()
    await expect(row(page, "old")).to_contain_text("expired")

    await page.set_viewport_size({"width": 375, "height": 700})
    await page.get_by_role("button", name="Cancel waiting").click()
    await expect(page.get_by_role("alertdialog")).to_contain_text(MARKUP)
    assert await page.locator("main img, dialog img").count() == 0
    assert not re.search("null|undefined|NaN", await page.locator("body").inner_text())
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    await page.keyboard.press("Escape")
    await page.get_by_role("searchbox").fill("expired")
    await expect(page.locator(".job")).to_have_count(1)


async def test_no_doubled_gesture_cancels_a_job(page, gateway):
    await page.clock.install(time=THREE)
    cancellations = await show(page, gateway, [job("a", 50)])
    button, question = page.get_by_role("button", name="Cancel a"), page.get_by_role("alertdialog")
    yes = question.get_by_role("button", name="Cancel the job")
    await button.focus()
    await page.clock.pause_at(THREE + 3600)

    for key in ("Enter", "Space"):
        await page.keyboard.press(key)
        await page.clock.run_for(2000)
        await expect(yes).to_be_enabled()
        await page.keyboard.press(key)
        await expect(question).to_be_hidden()
        await expect(button).to_be_focused()

    for _ in range(4):  # a held key
        await page.keyboard.down("Enter")
    await page.keyboard.up("Enter")
    await expect(question).to_contain_text("150 lines")

    # The worst case, in which "yes" appears under the pointer: a second tap at once, and then a slow double click.
    box = await yes.bounding_box()
    await page.mouse.click(box["x"] + 10, box["y"] + 10)
    await page.clock.run_for(2000)
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await expect(yes).to_be_enabled()
    assert not cancellations

    await yes.dblclick()
    await expect(row(page, "a")).to_contain_text("cancelled")
    assert cancellations == ["/admin/jobs/a/cancel"]


async def test_a_yes_does_not_answer_the_next_question(page, gateway):
    cancellations = await show(page, gateway, [job("a"), job("b")])
    await page.get_by_role("button", name="Cancel a").click()
    await page.get_by_role("button", name="Cancel the job").click()
    await expect(row(page, "a")).to_contain_text("cancelled")
    await page.get_by_role("button", name="Cancel b").click()
    await page.keyboard.press("Escape")
    async with page.expect_response("**/admin/jobs"):
        await expect(page.get_by_role("alertdialog")).to_be_hidden()
    assert cancellations == ["/admin/jobs/a/cancel"]


async def test_it_says_when_the_store_is_away_and_the_rest_stays_live(page, gateway):
    await show(page, gateway, [job("a")])
    await expect(row(page, "a")).to_be_visible()
    away = {"error": {"message": "The database is away."}}
    jobs = re.compile("/admin/jobs")
    await page.route(jobs, lambda route: route.fulfill(status=503, json=away))
    await expect(page.locator("#jobs")).to_contain_text("The database is away. These are out of date.")
    await expect(page.locator("#controls")).to_contain_text("Live")
    await page.get_by_role("button", name="Cancel a").click()
    await page.get_by_role("button", name="Cancel the job").click()
    await expect(page.locator("#notices")).to_contain_text("Could not cancel a. The database is away.")
    await page.unroute(jobs)
    await expect(page.locator("#jobs")).not_to_contain_text("away")


async def test_a_key_that_is_revoked_leaves_no_job_and_no_question_on_the_page(page, gateway):
    await show(page, gateway, [job("batch_secret")])
    await page.get_by_role("button", name="Cancel batch_secret").click()
    await page.route("**/admin/status", lambda route: route.fulfill(status=401))
    await refresh(page)
    await expect(page.get_by_label("Admin key")).to_be_focused()
    await expect(page.locator("body")).not_to_contain_text("batch_secret")


async def test_a_real_job_waits_runs_and_is_cancelled(page, gateway):
    await visit(page, gateway)
    await card(page, "narrow").get_by_role("button", name="Drain").click()
    await gateway.until_state("narrow", "drained")
    as_client = {"authorization": f"Bearer {CLIENT_KEY}"}
    made = await submit(gateway, lines(2000, "The same words in every line. " * 20), as_client)
    shown = row(page, made["id"])
    await expect(shown).to_contain_text(re.compile("^chatwaitingapp.*0 of 2,000 lines"))
    await expect(shown.locator(".remark")).to_be_visible()

    await card(page, "narrow").get_by_role("button", name="Resume").click()
    await expect(shown).to_contain_text(re.compile("running.*in about.*Tokens saved[1-9]"))
    await shown.get_by_role("button").click()
    await page.get_by_role("button", name="Cancel the job").click()
    await expect(shown).to_contain_text(re.compile(r"cancelled.*Ended\d"))
    cancelled = await ended(gateway, made, as_client)
    assert cancelled["status"] == "cancelled"
    await expect(shown).to_contain_text(f"{cancelled['request_counts']['completed']:,} of 2,000 lines")
