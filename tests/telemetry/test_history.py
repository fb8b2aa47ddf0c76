"""The history, through the admin API."""

import signal
import sqlite3
from contextlib import closing, suppress
from urllib.parse import quote, urlencode

import pytest

from gateway.telemetry.history.database import FILE_NAME
from tests.harness import chat_config, until, user


async def ask(gateway, page, **parameters):
    reply = await gateway.get(f"/admin/{page}?{urlencode(parameters)}")
    assert reply.status == 200, reply
    return reply.json[page]


def stored(gateway):
    """The ids in the file. A gateway is ready before it has made that, so this must neither need it nor make it."""
    uri = f"{(gateway.state_dir / FILE_NAME).as_uri()}?mode=ro"
    with suppress(sqlite3.OperationalError), closing(sqlite3.connect(uri, uri=True)) as connection:
        return [name for (name,) in connection.execute("SELECT id FROM requests")]
    return []


async def restart(gateway, number=signal.SIGTERM):
    gateway.send_signal(number)
    await gateway.exited()
    await gateway.start()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("api", ["chat/completions", "completions", "messages", "responses"])
async def test_a_request_is_found_by_each_of_its_ids(engines, front, api, stream):
    gateway, own = await front(await engines()), f"job 7/{api}?{stream}"
    body = {"messages": [user("Hi")], "prompt": "Hi", "input": "Hi", "max_tokens": 3, "max_output_tokens": 3}
    headers = {"x-request-id": own, "x-pacelane-priority": "low"}
    reply = await gateway.post(f"/v1/{api}", body | {"model": "chat", "stream": stream}, headers)
    first = reply.events[0] if stream else reply.json
    names = [reply.headers["x-request-id"], first.get("message", first.get("response", first))["id"], own]
    for name in names:
        record = (await gateway.get(f"/admin/requests/{quote(name, safe='')}")).json
        assert [record["id"], record["reply_id"], record["client_id"]] == names
    assert (record["priority"], record["max_tokens"]) == ("low", 3)


@pytest.mark.virtual_clock
async def test_filters_totals_and_pages(engines, serve):
    lanes = {name: {"url": (await engines(model=f"model-{name}")).url} for name in "ab"}
    gateway = await serve({"lanes": lanes, "routes": {"one": {"lanes": ["a"]}, "two": {"lanes": ["b"]}}})
    late = {"x-pacelane-start-within": "0.000001"}
    replies = [await gateway.chat(route, max_tokens=5, stream=True) for route in ("one", "two", "one", "none")]
    replies.append(await gateway.chat("two", max_tokens=7, stream=True, headers=late))
    ids = [reply.headers["x-request-id"] for reply in replies]

    async def found(**parameters):
        return [ids.index(record["id"]) for record in await ask(gateway, "requests", **parameters)]

    assert await found() == await found(since="1h") == [4, 3, 2, 1, 0]
    assert await found(route="one") == await found(lane="a") == await found(model="model-a") == [2, 0]
    assert await found(missed="start") == await found(missed="any", model="two") == [4]
    assert (await found(status=404), await found(missed="floor"), await found(until="1h")) == ([3], [], [])
    page = (await gateway.get("/admin/requests?limit=2")).json
    assert (page["more"], await found(until=page["requests"][-1]["time"])) == (True, [2, 1, 0])
    totals = [(row["route"], row["requests"], row["errors"], row["completion_tokens"], row["starts"])
              for row in await ask(gateway, "usage", by="route")]  # fmt: skip
    assert totals == [(None, 1, 1, 0, 0), ("one", 2, 0, 10, 0), ("two", 2, 0, 12, 1)]
    assert sum(row["requests"] for row in await ask(gateway, "usage", by="day", since="2d")) == 5


@pytest.mark.parametrize(
    "query",
    ["usage?by=team", "usage?since=7", "usage?kye=tax", "requests?limit=0", "requests?missed=yes"],
)
async def test_a_bad_question_names_its_parameter(engines, front, query):
    reply = await (await front(await engines())).get(f"/admin/{query}")
    assert (reply.status, reply.error["param"]) == (400, query.partition("?")[2].partition("=")[0])


@pytest.mark.virtual_clock
async def test_an_outage_has_its_beginning_and_its_end(engines, front):
    gateway = await front(await engines())

    async def outages():
        return [(each["lane"], each["state"], bool(each["ended"])) for each in await ask(gateway, "outages")]

    assert await outages() == []
    await gateway.post("/admin/lanes/a/drain", {})
    await until(outages)
    assert await outages() == [("a", "drained", False)]
    await gateway.post("/admin/lanes/a/resume", {})

    async def is_over():
        return await outages() == [("a", "drained", True)]

    await until(is_over)


async def test_it_is_written_unasked_and_outlives_a_kill(engines, serve):
    gateway = await serve(chat_config(await engines(answer="SECRET ANSWER")))
    first = await gateway.chat("chat", "SECRET PROMPT")
    await until(lambda: stored(gateway) == [first.headers["x-request-id"]])
    await restart(gateway, signal.SIGKILL)
    await gateway.chat("chat")
    await restart(gateway)
    assert [row["requests"] for row in await ask(gateway, "usage")] == [2]
    assert (await gateway.record(first))["lane"] == "a"
    await gateway.stop()  # or a file could be renamed between being listed and being read
    assert not [path for path in gateway.state_dir.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()]


@pytest.mark.virtual_clock
async def test_a_clients_id_that_is_not_ascii_is_found(engines, front):
    gateway = await front(await engines())
    reply = await gateway.chat("chat", headers={"x-request-id": "Müller/7"})
    record = (await gateway.get("/admin/requests/M%C3%BCller%2F7")).json
    assert (record.get("id"), record.get("client_id")) == (reply.headers["x-request-id"], "Müller/7")
