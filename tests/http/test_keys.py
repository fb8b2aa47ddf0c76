"""Keys say who may ask for what, and how much."""

import asyncio
import hashlib

import pytest
from click.testing import CliRunner

from gateway.cli import serve as serve_command
from gateway.config.reload import Source
from gateway.simulator import Fault
from tests.harness import Client, chat_config, until

OPS = {"ops": {"key": "ops-secret", "admin": True}}
ADMIN = [
    ("GET", "/admin/status"),
    ("GET", "/admin/requests/x"),
    ("POST", "/admin/explain"),
    ("POST", "/admin/lanes/a/drain"),
]


def bearer(key):
    return {"authorization": f"Bearer {key}"}


async def test_a_key_is_plain_or_hashed_and_comes_in_either_header(engines, front):
    hashed = f"sha256:{hashlib.sha256(b'two').hexdigest()}"
    engine = await engines()
    gateway = await front(engine, keys=OPS | {"plain": {"key": "one"}, "hashed": {"key": hashed}})
    async with Client(gateway.url) as client:
        wrong = [None, bearer(""), bearer("on"), bearer("one1"), bearer("öne"), bearer(hashed), {"x-api-key": "plain"}]
        for headers in wrong:
            for reply in (await client.chat("chat", headers=headers), await client.get("/v1/models", headers)):
                assert (reply.status, reply.code) == (401, "invalid_api_key")
        assert (await client.chat("absent")).status == 401
        assert engine.requests == []
        right = [
            (bearer("one"), "plain"),
            ({"authorization": "bearer two"}, "hashed"),
            ({"x-api-key": "two"}, "hashed"),
        ]
        for headers, name in right:
            reply = await client.chat("chat", headers=headers)
            assert (reply.whole, (await gateway.record(reply))["key"]) == (True, name)


async def test_admin_needs_an_admin_key_and_probes_need_none(engines, front):
    gateway = await front(await engines(), keys=OPS | {"app": {"key": "app"}})
    async with Client(gateway.url) as client:
        for method, path in ADMIN:
            for headers, status in [(None, 401), (bearer("app"), 403)]:
                async with client.open(method, path, None, headers) as reply:
                    assert reply.status == status, path
        assert [(await client.get(path)).status for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        status = await client.get("/admin/status", {"x-api-key": "ops-secret"})
    assert status.json["lanes"][0]["state"] == "up"
    assert b"ops-secret" not in status.body


async def test_a_key_sees_and_uses_only_its_routes(engines, configure):
    routes = {"open": {"lanes": ["a"], "aliases": ["alias"]}, "opera": {"lanes": ["a"], "aliases": ["hidden"]}}
    keys = OPS | {"app": {"key": "app", "routes": ["open"]}, "none": {"key": "none", "routes": []}}
    gateway = await configure({"lanes": {"a": await engines()}, "routes": routes, "keys": keys})
    async with Client(gateway.url, bearer("app")) as client:
        assert {card["id"] for card in (await client.get("/v1/models")).json["data"]} == {"open", "alias"}
        assert (await client.get("/v1/models/opera")).status in (403, 404)
        assert (await client.chat("alias")).whole
        for model in ("opera", "opera@0", "hidden"):
            reply = await client.chat(model)
            assert (reply.status, reply.code) == (403, "route_forbidden")
        message = (await client.chat("oper")).error["message"]
        assert ("open" in message, "opera" in message) == (True, False)
    assert (await gateway.chat("open", headers=bearer("none"))).status == 403


async def test_a_keys_priority_is_its_default_and_its_ceiling(engines, front):
    keys = OPS | {name: {"key": name, "priority": name} for name in ("low", "high")}
    gateway = await front(await engines(slots=1, fault=Fault("hang", after=1, times=1)), keys=keys)
    waiters = []
    async with gateway.running("chat", headers={"x-pacelane-pause": "never"}):
        for key, asked in [("low", "high"), ("high", None), ("high", "normal")]:
            headers = bearer(key) | ({"x-pacelane-priority": asked} if asked else {})
            waiters.append(asyncio.create_task(gateway.chat("chat", headers=headers)))
            await gateway.until_queued(len(waiters))
        queue = {(each["key"], each["priority"]) for each in (await gateway.status())["queue"]}
    await asyncio.gather(*waiters)
    assert queue == {("low", "low"), ("high", "high"), ("high", "normal")}


async def test_a_key_at_its_stream_limit_waits_and_holds_nobody_up(engines, front):
    engine = await engines(fault=Fault("hang", after=1, times=1))
    gateway = await front(engine, keys=OPS | {"batch": {"key": "batch", "max_streams": 1}})
    async with gateway.running("chat", headers=bearer("batch")):
        waiter = asyncio.create_task(gateway.chat("chat", headers=bearer("batch")))
        await gateway.until_queued(1)
        assert (await gateway.chat("chat")).whole
        assert [each["cause"] for each in (await gateway.status())["queue"]] == ["key_limit"]
    assert (await waiter).whole


@pytest.mark.virtual_clock
async def test_a_flood_from_one_key_does_not_bury_another(engines, front):
    """Keys share lane time, so each request takes a second or two."""
    engine = await engines(slots=1, slowdown=1100, fault=Fault("hang", after=1, times=1))
    gateway = await front(engine, keys=OPS | {name: {"key": name} for name in ("flood", "calm")})

    def ask(key, count):
        return asyncio.gather(
            *(gateway.chat("chat", headers=bearer(key), user=key, max_tokens=2) for _ in range(count))
        )

    async with gateway.running("chat"):
        flood = ask("flood", 10)
        await gateway.until_queued(10)
        calm = ask("calm", 2)
        await gateway.until_queued(12)
    await asyncio.gather(flood, calm)
    assert [request.body["user"] for request in engine.requests[1:5]].count("calm") == 2


async def test_a_revoked_key_stops_working_at_once(engines, front):
    engine = await engines()
    gateway = await front(engine, keys=OPS | {"app": {"key": "old"}})
    assert (await gateway.chat("chat", headers=bearer("old"))).whole
    await gateway.reload(chat_config(engine, keys=OPS | {"app": {"key": "new"}}))
    assert [(await gateway.chat("chat", headers=bearer(key))).status for key in ("old", "new")] == [401, 200]


KEYLESS = "lanes: {a: {url: 'http://localhost:1'}}\n"
KEYED = KEYLESS + "keys: {app: {key: secret}}\n"


@pytest.mark.parametrize(
    ("text", "flags", "starts"),
    [
        (KEYLESS, ["--host", "::1"], True),
        (KEYLESS, ["--host", "0.0.0.0"], False),
        (KEYLESS, ["--host", ""], False),
        (KEYLESS, ["--host", "0.0.0.0", "--allow-anonymous"], True),
        (KEYED, ["--host", "0.0.0.0"], True),
    ],
)
def test_beyond_loopback_no_keys_must_be_asked_for(monkeypatch, tmp_path, text, flags, starts):
    started = []

    async def serve(source, options):  # in place of the server, so that nothing listens
        started.append(options)

    monkeypatch.setattr(serve_command, "serve", serve)
    (tmp_path / "routes.yaml").write_text(text)
    result = CliRunner().invoke(serve_command.command, ["--config", str(tmp_path / "routes.yaml"), *flags])
    assert (bool(started), "--allow-anonymous" in f"{result.output} {result.exception}") == (starts, not starts)


async def test_nor_can_a_reload_take_the_keys_away(tmp_path):
    path, applied = tmp_path / "routes.yaml", []
    path.write_text(KEYED)
    source = Source(path, need_keys=True)
    watching = asyncio.create_task(source.watch(applied.append))
    path.write_text(KEYLESS)
    source.ask()
    await until(lambda: source.error)
    watching.cancel()
    assert ("--allow-anonymous" in source.error, list(source.config.keys), applied) == (True, ["app"], [])


async def test_either_secret_is_the_same_key(engines, front):
    second = f"sha256:{hashlib.sha256(b'new').hexdigest()}"
    gateway = await front(await engines(), keys=OPS | {"app": {"key": "old", "second_key": second}})
    for secret in ("old", "new"):
        reply = await gateway.chat("chat", headers=bearer(secret))
        assert (reply.whole, (await gateway.record(reply))["key"]) == (True, "app")


async def test_an_expired_key_is_told_so_everywhere(engines, front):
    past = {"key": "old", "second_key": "older", "admin": True, "expires": "2020-01-31"}
    gateway = await front(await engines(), keys=OPS | {"past": past, "app": {"key": "app", "expires": "2999-01-01"}})
    async with Client(gateway.url) as client:
        for headers in (bearer("old"), {"x-api-key": "older"}):
            pages = [await client.get(path, headers) for path in ("/v1/models", "/admin/status")]
            for reply in (await client.chat("chat", headers=headers), *pages):
                assert (reply.status, reply.code) == (401, "invalid_api_key")
                assert b"has expired, at 2020-01-31 23:59:59 UTC" in reply.body
        assert (await client.chat("chat", headers=bearer("app"))).whole


async def test_metrics_name_keys_only_to_an_admin(engines, front):
    expired = {"key": "old", "admin": True, "expires": "2020-01-01"}
    gateway = await front(await engines(), keys=OPS | {"takeover": {"key": "app"}, "old": expired})
    assert (await gateway.chat("chat", headers=bearer("app"))).whole
    async with Client(gateway.url) as client:
        for headers in (bearer("ops-secret"), {"x-api-key": "ops-secret"}):
            assert b'key="takeover"' in (await client.get("/metrics", headers)).body
        for headers in (None, bearer("app"), bearer("old"), bearer("wrong")):
            page = (await client.get("/metrics", headers)).body
            assert (b"pacelane_requests_total" in page, b"takeover" in page) == (True, False), headers


async def test_the_health_pages_of_engines_need_no_key(engines, front):
    gateway = await front(await engines(), keys=OPS)
    async with Client(gateway.url) as client:
        for path in ("/health", "/v1/health"):
            reply = await client.get(path)
            assert (reply.status, reply.json) == (200, {"status": "ok"})
