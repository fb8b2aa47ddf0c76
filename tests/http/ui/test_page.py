"""The page as a whole: signing in, problems, and a gateway that is away or behind a proxy."""

import re

import pytest
from playwright.async_api import expect

from tests.http.ui.browsing import CLIENT_KEY, MARKUP, card, refresh, sign_in, visit

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_it_asks_for_an_admin_key_and_keeps_it_only_in_the_tab(page, gateway):
    await page.goto(f"{gateway.url}/ui")
    for key in ("wrong-ключ", CLIENT_KEY):
        async with page.expect_response(lambda response: "authorization" in response.request.headers) as answer:
            await sign_in(page, key)
        await expect(page.locator("#key-error")).to_have_text((await (await answer.value).json())["error"]["message"])
        await expect(page.locator("#board")).to_be_hidden()
    await sign_in(page)
    await expect(card(page, "narrow")).to_be_visible()
    await page.reload()
    await expect(card(page, "narrow")).to_be_visible()
    assert await page.evaluate("[localStorage.length, document.cookie, location.search]") == [0, "", ""]

    await page.get_by_role("button", name="Forget key").click()
    await expect(page.get_by_label("Admin key")).to_be_focused()
    assert await page.evaluate("sessionStorage.length") == 0
    assert "narrow" not in await page.content()


async def test_trouble_is_listed_worst_first_with_its_time(page, gateway):
    record = await gateway.record(await gateway.chat("chat"))
    status = await gateway.status()
    three = 1_700_017_200  # 03:00:00 UTC
    slow, down = status["lanes"]
    slow["speed"] |= {"decode": 1.5, "slow_since": three - 7200}
    down |= {"state": "down", "detail": "connection refused", "since": three - 300}
    status["hosts"][0]["gpus"][1]["throttled"] = ["too hot"]
    status["config"]["error"] = f"routes.yaml:3: {MARKUP}"
    attempts = [record["attempts"][0] | {"lane": "first"}, record["attempts"][0] | {"continues": True}]
    missed = record | {"time": three - 60, "floor_kept": False, "attempts": attempts}
    status |= {"time": three, "label": "A rehearsal", "routes": [], "requests": [missed, missed | {"time": 0}]}
    await visit(page, gateway, status)

    await expect(page.locator(".lead")).to_have_text(f"{MARKUP} is downsince 02:55:00 (5 min)")
    await expect(page.locator(".problems li")).to_contain_text(
        [
            "The config has an error",
            "narrow is slowsince 01:00:00 (2 h 0 min)1.5 tok/s",
            "GPU 1 on rig is throttled",
            re.compile("^1 recent request missed the floor.*continued after first failed"),
        ]
    )
    await expect(page.locator("#notices")).to_contain_text("A rehearsal")
    await expect(page.locator("#notices pre")).to_have_text(status["config"]["error"])
    await expect(page).to_have_title(f"{MARKUP} is down, and 4 more · Pacelane")


async def test_it_says_when_the_gateway_is_unreachable_and_recovers(page, gateway):
    await visit(page, gateway)
    await page.route("**/admin/**", lambda route: route.abort())
    await page.get_by_role("button", name="Drain narrow").click()
    await expect(page.locator("#notices")).to_contain_text("Could not drain narrow")
    await expect(page.locator("#notices")).to_contain_text("The gateway is unreachable since")
    await expect(page.locator("#board")).to_have_class("stale")
    error = {"code": "origin_forbidden", "message": "See `access.host_names`."}
    await page.route("**/admin/**", lambda route: route.fulfill(status=403, json={"error": error}))
    await refresh(page)
    await expect(page.locator("#notices")).to_contain_text(error["message"])
    await page.unroute("**/admin/**")
    await expect(page.locator("#controls")).to_contain_text("Live")
    await expect(page.locator("#notices")).not_to_contain_text("unreachable")


async def test_one_unknown_lane_behind_a_path_prefix_fits_a_phone(page, gateway):
    status = await gateway.status()
    unknown = dict.fromkeys(("engine", "model", "quantization", "gpus", "slots", "context", "floor"))
    speed = {"decode": None, "prefill": None, "samples": 0, "source": "unknown"}
    lane = status["lanes"][0] | unknown | {"name": "x" * 200, "host": "localhost", "curve": [], "speed": speed}
    status |= {"lanes": [lane], "hosts": [{"name": "localhost", "nvlink": [], "agent": None, "gpus": []}], "routes": []}
    paths = []

    async def proxy(route):
        paths.append(route.request.url.removeprefix(gateway.url))
        if paths[-1] == "/gateway/admin/status":
            return await route.fulfill(json=status)
        return await route.fulfill(response=await route.fetch(url=gateway.url + paths[-1].removeprefix("/gateway")))

    await page.route("**/*", proxy)
    await page.set_viewport_size({"width": 375, "height": 700})
    await page.goto(f"{gateway.url}/gateway/ui")
    await expect(page.get_by_role("article")).to_contain_text("No speed is known yet")
    await expect(page.locator("#hardware")).to_contain_text("GPUs not declared")
    assert not re.search("null|undefined|NaN", await page.locator("body").inner_text())
    assert await page.evaluate("document.documentElement.scrollWidth") <= 375
    assert all(path.startswith("/gateway/") for path in paths)
