"""Clients that speak older or less usual HTTP are served like any other."""

import asyncio
import codecs
import gzip
import json
import socket

import pytest

from gateway.simulator import Fault
from tests.harness import CHAT, until, user

MB = 2**20
SMALL = json.dumps({"model": "chat", "messages": [user("Hi")], "max_tokens": 5}).encode()


def post(body, *headers, path=CHAT, version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "host: localhost", f"content-length: {len(body)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def talk(gateway, *packets):
    """Sends everything before it reads, as most clients do. Returns the head and the rest, up to the close."""

    def blocking():
        with socket.create_connection(("127.0.0.1", gateway.port), timeout=30) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for packet in packets:
                connection.sendall(packet)
            with connection.makefile("rb") as reply:
                return reply.read()

    head, _, rest = (await asyncio.to_thread(blocking)).partition(b"\r\n\r\n")
    return head.decode().lower(), rest


async def test_head_gives_the_headers_of_get(engines, front):
    gateway = await front(await engines())
    for path in ("/healthz", "/readyz", "/metrics", "/v1/models", "/v1/models/chat", "/ui", "/admin/status"):
        head, rest = await talk(gateway, f"HEAD {path} HTTP/1.0\r\n\r\n".encode())
        assert (head.split()[1], "content-type" in head, rest) == ("200", True, b""), path


async def test_a_stream_to_an_http_1_0_client_is_not_chunked(engines, front):
    gateway = await front(await engines())
    head, rest = await talk(gateway, post(SMALL[:-1] + b', "stream": true}', version="1.0"))
    events = rest.removesuffix(b"\n\n").split(b"\n\n")
    assert "transfer-encoding" not in head
    assert (all(event.startswith(b"data: ") for event in events), events[-1]) == (True, b"data: [DONE]")
    head, rest = await talk(gateway, post(SMALL, version="1.0"))
    assert json.loads(rest)["choices"][0]["finish_reason"]


@pytest.mark.parametrize("offer", ["Upgrade: h2c", "upgrade:H2C", "UPGRADE: websocket", "Upgrade: TLS/1.2, h2c"])
async def test_an_offer_to_upgrade_is_ignored(engines, front, offer):
    gateway = await front(await engines())
    request = post(SMALL, "connection: Upgrade, close", offer)
    for packets in ([request], [bytes([byte]) for byte in request]):
        head, rest = await talk(gateway, *packets)
        assert (head.split()[1], "choices" in json.loads(rest)) == ("200", True)
    _, rest = await talk(gateway, post(SMALL, "connection: upgrade", offer) + request)
    assert rest.count(b'"choices"') == 2


@pytest.mark.parametrize(
    ("path", "header", "status"),
    [
        (CHAT, "accept: */*", "413"),
        ("/admin/explain", "accept: */*", "413"),
        (CHAT, "origin: http://elsewhere.invalid", "403"),
        ("/chat/completions", "accept: */*", "404"),
        (CHAT, "x-long: " + "x" * MB, "400"),
        (CHAT, "not a header", "400"),
    ],
    ids=["size", "admin", "origin", "path", "long head", "bad head"],
)
async def test_an_early_refusal_reaches_a_client_that_is_still_sending(engines, front, path, header, status):
    gateway = await front(await engines(), limits={"max_body_bytes": 1000})
    head, _ = await talk(gateway, post(b" " * 20 * MB, "connection: close", header, path=path))
    assert head.split()[1] == status


async def test_a_body_that_was_never_asked_for_ends_the_connection(engines, front):
    """Or the client's next request would be taken for that body."""
    gateway = await front(await engines(), limits={"max_body_bytes": 1000})
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(post(b" " * 2000, "expect: 100-continue").rstrip(b" "))
    head = await reader.readuntil(b"\r\n\r\n")
    writer.close()
    assert (head.split()[1], b"connection: close" in head) == (b"413", True)


async def test_pipelined_requests_are_answered_in_order_whatever_their_framing(engines, front):
    gateway = await front(await engines())
    streamed = SMALL[:-1] + b', "stream": true}'
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ntransfer-encoding: chunked\r\n\r\n".encode()
    chunked = head + b"%x\r\n%b\r\n0\r\nx-trailer: 1\r\n\r\n" % (len(SMALL), SMALL)
    _, rest = await talk(gateway, post(streamed) + chunked + post(SMALL.ljust(MB)) + post(streamed, version="1.0"))
    first, second, third, last = rest.split(b"HTTP/1.1 200 OK\r\n")
    assert first.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")
    assert (b'"message"' in second, b'"message"' in third) == (True, True)
    assert last.endswith(b"data: [DONE]\n\n")


@pytest.mark.parametrize(
    "sent",
    [post(SMALL.ljust(MB)), post(SMALL.ljust(MB), version="1.0"), post(SMALL) * 2],
    ids=["large", "HTTP/1.0", "pipelined"],
)
async def test_a_client_that_leaves_is_noticed_whatever_it_sent(engines, front, sent):
    engine = await engines(fault=Fault("hang", after=1))
    gateway = await front(engine)
    _, writer = await asyncio.open_connection("127.0.0.1", gateway.port)
    writer.write(sent)
    await until(lambda: engine.active == 1)
    writer.close()
    await until(lambda: engine.active == 0)
    await gateway.until_status(lambda now: now["process"]["requests"] == 0)


async def test_the_dashboard_serves_its_own_files_and_no_others(engines, front):
    gateway = await front(await engines())
    for path, kind in [("/ui", "text/html"), ("/ui/app.js", "javascript"), ("/ui/icon.svg", "image/svg+xml")]:
        head, _ = await talk(gateway, f"GET {path} HTTP/1.0\r\n\r\n".encode())
        assert (head.split()[1], kind in head, "content-security-policy" in head) == ("200", True, True), head
    for name in ("absent.js", "../app.py", "app.js/x", "%00", "x" * 300):
        head, rest = await talk(gateway, f"GET /ui/{name} HTTP/1.0\r\n\r\n".encode())
        assert (head.split()[1], json.loads(rest)["error"]["code"]) == ("404", "not_found"), name


async def test_a_bad_query_parameter_is_named(engines, front):
    gateway = await front(await engines())
    for value in ("many", "-1", "1.5", "9" * 10):
        reply = await gateway.post(f"/admin/explain?prompt_tokens={value}", SMALL)
        assert (reply.status, reply.code, reply.error["param"]) == (400, "invalid_request", "prompt_tokens")


async def test_a_byte_order_mark_is_skipped(engines, front):
    gateway = await front(await engines())
    assert (await gateway.post(CHAT, codecs.BOM_UTF8 + SMALL)).whole
    assert (await gateway.post(CHAT, gzip.compress(codecs.BOM_UTF8 + SMALL), {"content-encoding": "gzip"})).whole
    await gateway.until_status(lambda now: now["process"]["held"] == 0)


async def test_messages_name_the_request_as_anthropics_clients_expect(engines, front):
    gateway = await front(await engines())
    asked = json.loads(SMALL)
    replies = [await gateway.post("/v1/messages", body) for body in (asked, asked | {"stream": True}, {})]
    replies += [await gateway.post("/v1/messages/count_tokens", asked), await gateway.get("/v1/messages")]
    assert [reply.status for reply in replies] == [200, 200, 400, 200, 405]
    assert all(reply.headers.get("request-id") == reply.headers["x-request-id"] for reply in replies)
