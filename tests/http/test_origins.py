"""A web page in the user's browser cannot drive a keyless gateway."""

import pytest

from tests.harness import CHAT

PAGE = "https://chat.example"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}


async def preflight(gateway, origin):
    async with gateway.open("OPTIONS", CHAT, None, PREFLIGHT | {"origin": origin}) as reply:
        return reply


async def test_other_origins_and_rebound_names_are_refused(engines, front):
    engine = await engines()
    gateway = await front(engine)
    rebound = f"chat.example:{gateway.port}"
    for headers in (
        {"origin": PAGE, "content-type": "text/plain"},
        {"origin": "null"},
        {"origin": "http://localhost.chat.example"},
        {"origin": "http://["},
        {"host": rebound},
        {"host": rebound, "origin": f"http://{rebound}"},
        {"host": "127.0.0.1.chat.example"},
    ):
        for reply in (
            await gateway.chat("chat", headers=headers),
            await gateway.post("/admin/lanes/a/drain", None, headers),
        ):
            assert (reply.status, "access-control-allow-origin" in reply.headers) == (403, False), headers
    assert (await gateway.get("/admin/status", {"host": rebound})).status == 403
    assert "access-control-allow-origin" not in (await preflight(gateway, PAGE)).headers
    assert (engine.requests, (await gateway.lanes())["a"]["state"]) == ([], "up")


async def test_its_own_page_and_its_own_names_are_served(engines, front):
    gateway = await front(await engines(), access={"host_names": ["gateway.example"]})
    for host in ("127.0.0.1", "localhost", "[::1]", "gateway.example"):
        address = f"{host}:{gateway.port}"
        assert (await gateway.chat("chat", headers={"host": address, "origin": f"http://{address}"})).whole


@pytest.mark.parametrize("allowed", [PAGE, "*"])
async def test_cors_for_the_configured_origins(engines, front, allowed):
    gateway = await front(await engines(), access={"origins": [allowed]}, keys={"ops": {"key": "k", "admin": True}})
    asked = await preflight(gateway, PAGE)
    assert asked.status < 300
    assert "authorization" in asked.headers["access-control-allow-headers"].lower()
    headers = {"origin": PAGE}
    replies = [await gateway.chat("chat", stream=True, headers=headers), await gateway.chat("absent", headers=headers)]
    for reply in (asked, *replies):
        assert reply.headers["access-control-allow-origin"] in (PAGE, allowed)
    assert "x-request-id" in replies[0].headers["access-control-expose-headers"]
    other = await preflight(gateway, "https://other.example")
    assert ("access-control-allow-origin" in other.headers) == (allowed == "*")


async def test_with_keys_any_host_name_will_do(engines, front):
    gateway = await front(await engines(), keys={"ops": {"key": "k", "admin": True}})
    assert (await gateway.chat("chat", headers={"host": "llm.example"})).whole
