"""The lanes' cards and the hardware: trouble, draining and large fleets."""

import copy
import re

import pytest
from playwright.async_api import expect

from gateway.simulator import Curve, Fault
from tests.http.ui.browsing import MARKUP, card, refresh, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_lane_named_in_markup_is_drained_and_resumed_by_keyboard(page, gateway):
    await visit(page, gateway)
    await page.locator(".chip", has_text=MARKUP).press("Enter")
    await expect(card(page, MARKUP)).to_be_focused()
    await page.keyboard.press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("button", name=f"Resume {MARKUP}")).to_be_visible()
    assert (await gateway.lanes())[MARKUP]["state"] == "drained"
    await expect(page.locator(".verdict")).to_contain_text(f"Route {MARKUP} has no lane")
    await expect(page.locator(".problems")).to_contain_text(f"{MARKUP} is drained")
    assert await page.locator("main img").count() == 0

    await page.keyboard.press("Tab")
    await page.keyboard.press("Space")
    await expect(page.get_by_role("button", name=f"Drain {MARKUP}")).to_be_visible()
    await expect(card(page, MARKUP)).to_be_focused()
    await expect(page).to_have_title("All lanes are up · Pacelane")


async def test_lanes_are_drawn_under_their_gpus_in_both_themes(page, gateway):
    await visit(page, gateway, await gateway.status())
    board = page.locator(".board.linked")
    await expect(board.get_by_role("img")).to_have_count(4)
    chip = await board.get_by_role("button").bounding_box()
    first, last = [await board.get_by_role("img", name=f"GPU {index}").bounding_box() for index in (2, 3)]
    assert (chip["x"], chip["x"] + chip["width"]) == pytest.approx((first["x"], last["x"] + last["width"]), abs=1)

    async def is_dark():
        colour = await page.evaluate("getComputedStyle(document.body).backgroundColor")
        return max(map(int, re.findall(r"\d+", colour))) < 128

    assert not await is_dark()
    await page.emulate_media(color_scheme="dark")
    assert await is_dark()
    await page.get_by_role("button", name="light and dark").click()
    await page.reload()
    assert not await is_dark()


async def test_among_hundreds_of_lanes_trouble_comes_first_and_focus_stays(page, gateway):
    status = await gateway.status()
    lanes = [copy.deepcopy(status["lanes"][0]) | {"name": f"lane-{n}", "host": f"host-{n // 5}"} for n in range(400)]
    status |= {"lanes": lanes, "hosts": [status["hosts"][0] | {"name": f"host-{n}"} for n in range(80)], "routes": []}
    await visit(page, gateway, status)
    await expect(page.get_by_role("article")).to_have_count(16)
    await page.get_by_role("button", name="Drain lane-9").focus()

    lanes[9]["state"] = lanes[377]["state"] = "down"
    await refresh(page)
    await expect(page.locator(".lane h3").nth(1)).to_have_text("lane-377")
    await expect(page.locator(".host h3").nth(1)).to_have_text("host-75")
    await expect(page.get_by_role("button", name="Drain lane-9")).to_be_focused()

    await page.keyboard.type("/lane-399")
    await expect(page.locator(".lane h3")).to_have_text(["lane-399"])
    await page.get_by_role("searchbox").fill("")
    await page.keyboard.type("lane-1")
    await page.locator("#lanes").get_by_text("Show all 111 lanes").press("Enter")
    await expect(page.locator(".lane")).to_have_count(111)


async def test_a_server_with_several_models_shows_what_is_loaded_and_what_loads_cost(page, gateway):
    status = await gateway.status()
    alone = status["lanes"][0]
    big = {"name": "big", "server_models": 3, "max_loaded": 1, "loaded": True, "loads": 12, "load_seconds": 4.2}
    assert big.keys() <= alone.keys()
    status["lanes"] = [alone, alone | big, alone | {"name": "small", "server_models": 3, "loaded": False}]
    await visit(page, gateway, status)

    await expect(card(page, "big").locator("dl").last).to_have_text("ModelloadedLoads12Load time4.2 sRoom1 of 3")
    await expect(card(page, "small").locator("dl").last).to_have_text("Modelnot loadedLoads0Load time–Room–")
    await expect(card(page, "narrow")).not_to_contain_text("Loads")


async def test_a_lane_that_falls_silent_in_mid_stream_is_a_problem_until_it_goes_on(page, gateway, ui_rig):
    engine = ui_rig.engines[1]
    await visit(page, gateway)
    engine.fault = fault = Fault("pause", after=20)
    async with gateway.stream(MARKUP, max_tokens=30_000) as running:
        await running.read(20)
        await expect(page.locator(".verdict.bad")).to_contain_text(f"{MARKUP} is silent")
        await expect(card(page, MARKUP)).to_contain_text("silent since")
        await expect(page.locator(".figures .card", has_text="Output")).to_contain_text("Output0 tok/s")
        engine.fault = None
        fault.release()
        await running.read(40)
        await refresh(page)
        await expect(card(page, MARKUP).locator("header")).to_contain_text("running")


async def test_a_slow_double_click_drains_and_does_not_resume(page, gateway):
    await visit(page, gateway)
    await page.get_by_role("button", name="Drain narrow").click()
    resume = page.get_by_role("button", name="Resume narrow")
    await expect(resume).to_be_enabled()
    actions = []
    page.on("request", lambda request: request.method == "POST" and actions.append(request.url))
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    async with page.expect_response("**/admin/status"):
        await refresh(page)
    assert actions == []

    await resume.click()
    await gateway.until_state("narrow", "up")


@pytest.mark.parametrize("scrolled", [False, True])
async def test_a_card_stays_under_the_pointer_when_lanes_get_into_trouble(page, gateway, scrolled):
    status = await gateway.status()
    lanes = [copy.deepcopy(status["lanes"][0]) | {"name": f"lane-{n}", "gpus": []} for n in range(20)]
    status |= {"lanes": lanes, "routes": []}
    await page.set_viewport_size({"width": 1200, "height": 500 if scrolled else 1400})
    await visit(page, gateway, status)
    await card(page, "lane-2").get_by_role("button").hover()
    before = await card(page, "lane-2").bounding_box()

    for number in (2, 17, 18):
        lanes[number]["state"] = "drained"
    await refresh(page)
    await expect(page.get_by_role("button", name="Resume lane-2")).to_be_visible()
    assert await card(page, "lane-2").bounding_box() == pytest.approx(before, abs=1)

    await page.mouse.move(0, 0)
    await refresh(page)
    await expect(page.locator(".lane h3").nth(1)).to_have_text("lane-17")


async def test_a_drained_lane_that_is_down_shows_both_and_keeps_its_time(page, gateway, ui_rig):
    engine = ui_rig.engines[0]
    await engine.kill()
    await gateway.chat("chat", headers={"x-pacelane-floor": "1000"})
    await gateway.until_state("narrow", "down")
    await visit(page, gateway)
    down_since = re.search(r"down since [\d:]+", await card(page, "narrow").text_content())[0]
    await page.get_by_role("button", name="Drain narrow").click()

    await expect(card(page, "narrow").locator(".tag")).to_have_text(["down", "drained"])
    await expect(card(page, "narrow")).to_contain_text(re.compile(f"{down_since}.*connection refused"))
    await expect(page.locator("#overview")).to_contain_text("narrow is down and drained")
    await page.get_by_role("searchbox").fill("down")
    await expect(page.locator(".lane h3")).to_have_text(["narrow"])
    await engine.start()
    await gateway.post("/admin/lanes/narrow/resume")
    await gateway.until_state("narrow", "up")


async def test_enter_twice_drains_and_does_not_resume(page, gateway):
    await visit(page, gateway)
    actions = []
    page.on("request", lambda request: request.method == "POST" and actions.append(request.url))
    await page.get_by_role("button", name="Drain narrow").press("Enter")
    await expect(page.get_by_role("button", name="Resume narrow")).to_be_visible()
    await page.keyboard.press("Enter")
    async with page.expect_response("**/admin/status"):
        await refresh(page)
    await gateway.post("/admin/lanes/narrow/resume")
    assert actions == [f"{gateway.url}/admin/lanes/narrow/drain"]


async def test_a_stream_stays_red_once_its_floor_is_given_up(page, gateway, ui_rig):
    engine = ui_rig.engines[0]
    await visit(page, gateway)
    async with gateway.running("chat", max_tokens=60, headers={"x-pacelane-floor": "30"}):
        engine.curve, usual = Curve({1: 8}), engine.curve

        def is_given_up(status):
            return any(each["reserve"] is None and each["tokens"] >= 16 for each in status["lanes"][0]["streams"])

        await gateway.until_status(is_given_up)
        status = await gateway.status()
        engine.curve = usual
    await visit(page, gateway, status)
    await expect(card(page, "narrow").locator(".stream.bad")).to_contain_text("< 30")
    await expect(page.locator(".verdict")).to_contain_text("narrow is slow")
