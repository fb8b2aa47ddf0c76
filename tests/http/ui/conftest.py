"""The dashboard in Chromium, served by a real gateway. The files share a browser, and so the session's event loop.

States that are slow or hard to bring about are made by editing the gateway's own status on its way to the page.
"""

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from gateway.simulator import Curve
from scripts.testing import require
from tests.harness import Rig
from tests.http.ui.browsing import ADMIN_KEY, CLIENT_KEY, MARKUP

expect.set_options(timeout=30_000)

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    program = require("chromium")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=QUIET)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def ui_rig(tmp_path_factory):
    async with Rig.open(tmp_path_factory.mktemp("rig")) as rig:
        yield rig


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def gateway(browser, ui_rig):
    narrow = await ui_rig.engine(slots=1, curve=Curve({1: 100}))
    other = await ui_rig.engine(model=MARKUP)
    config = {
        "hosts": {"rig": {"gpus": {"0-5": "V100-SXM2-32GB"}, "nvlink": [[0, 1, 2, 3]]}},
        "lanes": {
            "narrow": {"url": narrow, "host": "rig", "gpus": [2, 3], "speed": {"decode": 100}},
            MARKUP: {"url": other, "host": "rig", "gpus": [5], "timeouts": {"idle": 10}},
        },
        "routes": {"chat": {"lanes": ["narrow"], "floor": 2}, MARKUP: {"lanes": [MARKUP]}},
        "keys": {"ops": {"key": ADMIN_KEY, "admin": True}, "app": {"key": CLIENT_KEY}},
    }
    # A process of its own, since the page reports other tests' recent failures.
    gateway = await ui_rig.serve(config, headers={"authorization": f"Bearer {ADMIN_KEY}"})
    await gateway.until_status(lambda now: [lane["state"] for lane in now["lanes"]] == ["up", "up"])
    return gateway


@pytest.fixture
def screen():
    return {"viewport": {"width": 1200, "height": 500}}


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser, gateway, screen):
    """Fails the test on any script error, breach of the content security policy, or request to another origin."""
    page = await browser.new_page(**screen, timezone_id="UTC", reduced_motion="reduce")
    trouble, urls = [], []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: "Security Policy" in message.text and trouble.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    await page.unroute_all(behavior="ignoreErrors")
    await page.close()
    assert not trouble
    assert all(url.startswith(f"{gateway.url}/") for url in urls)
