"""What a client can do with Ollama directly, it can do through the gateway."""

import json

import pytest

from gateway.simulator import Script, words
from tests.harness import CHAT, TOOLS, chunk, sse, user
from tests.http.test_ollama_api import chat, lines

pytestmark = pytest.mark.virtual_clock

KEYS = {"k": {"key": "a-long-enough-secret", "admin": True}}


def page(body):
    return Script([json.dumps(body).encode()], content_type="application/json")


async def test_the_root_and_the_version_answer_without_a_key(engines, serve):
    config = {"lanes": {"a": {"url": (await engines()).url}}, "keys": KEYS}
    gateway = await serve(config, headers={"authorization": "Bearer wrong"})
    async with gateway.open("HEAD", "/") as head:
        assert head.status == 200
    assert (await gateway.get("/")).body == b"Ollama is running"
    assert (await gateway.get("/api/version")).json == {"version": "0.13.4"}


async def test_a_browser_at_the_root_is_sent_to_the_dashboard(engines, front):
    reply = await (await front(await engines())).get("/", {"accept": "text/html,*/*;q=0.8"})
    assert reply.headers.get("location") == "ui" or b"<html" in reply.body


@pytest.mark.parametrize(
    "abilities", [["completion"], ["completion", "tools", "thinking"], ["completion", "insert"], ["embedding"]]
)
async def test_show_has_the_models_abilities_template_and_width(engines, front, abilities):
    info = {"general.architecture": "bert", "bert.embedding_length": 384}
    shown = page({"capabilities": abilities, "template": "{{ .Suffix }}", "model_info": info})
    gateway = await front(await engines(dialect="ollama", scripts={"/api/show": shown}))
    got = (await gateway.post("/api/show", {"Model": "CHAT"})).json
    assert (got["capabilities"], got["template"]) == (abilities, "{{ .Suffix }}")
    assert got["model_info"]["pacelane.embedding_length"] == 384


@pytest.mark.parametrize("name", ["Chat", "CHAT:Latest", "Chat@1"])
async def test_a_models_name_has_no_case(engines, front, name):
    [reply] = lines(await chat(await front(await engines()), model=name, stream=False))
    assert (reply["model"], reply["message"]["content"]) == (name, words(9))


@pytest.mark.parametrize("path", ["chat", "generate"])
async def test_a_preload_loads_the_model_as_it_was_asked_to(engines, front, path):
    engine = await engines(dialect="ollama", preloaded=False)
    how = {"keep_alive": -1, "options": {"num_ctx": 999}}
    [reply] = lines(await (await front(engine)).post(f"/api/{path}", {"model": "chat"} | how))
    [sent] = [each.body for each in engine.probes if each.path == "/api/generate"]
    assert (reply["done_reason"], engine.loads, engine.requests) == ("load", engine.names, [])
    assert (sent["keep_alive"], sent["options"]["num_ctx"]) == (-1, 999)


@pytest.mark.parametrize("path", ["generate", "embed"])
async def test_a_preload_loads_another_engines_model(engines, front, path):
    engine = await engines(models=["x", "y"], router=True, preloaded=False)
    reply = await (await front({"url": engine.url, "model": "y"})).post(f"/api/{path}", {"model": "chat"})
    assert (reply.status, engine.loads) == (200, ["y"])
    assert not reply.json.get("response") and not reply.json.get("embeddings")


async def test_a_preload_that_no_lane_can_do_fails(engines, front):
    gateway = await front(engine := await engines(dialect="ollama", preloaded=False), max_wait=1)
    await engine.kill()
    assert (await gateway.post("/api/generate", {"model": "chat"})).status >= 500


@pytest.mark.parametrize("no_time", [0.0, "0", "0m", "0h0m0s", "-0s", "0.0ms", ".0µs"])
async def test_an_unload_is_never_taken_for_a_load(engines, front, no_time):
    reply = await (await front(await engines())).post("/api/generate", {"model": "chat", "keep_alive": no_time})
    assert (reply.status, "unload" in reply.json["error"]) == (400, True)


@pytest.mark.parametrize("dialect", ["ollama", "llama.cpp"])
async def test_fields_are_read_in_any_case_and_the_clients_own_names_keep_theirs(engines, front, dialect):
    def request(case):
        call = {case("function"): {case("name"): "Weather", case("arguments"): {"City": "Oslo"}}}
        properties = {"Type": {case("anyOf"): [{case("type"): "string", "minLength": 1}]}}
        function = {case("name"): "Weather", case("parameters"): {case("properties"): properties}}
        fields = {
            "model": "chat",
            "stream": False,
            "messages": [
                {case("role"): "assistant", case("tool_calls"): [call]},
                {"role": "user", case("content"): "?"},
            ],
            "tools": [{case("type"): "function", case("function"): function}],
            "options": {"num_predict": 3},
            "truncate": True,
        }
        return {case(name): value for name, value in fields.items()}

    gateway = await front(engine := await engines(dialect=dialect))
    for case in (str, str.upper):
        assert (await gateway.post("/api/chat", request(case))).status == 200
    usual, capitals = (each.body for each in engine.requests[-2:])
    assert capitals == usual
    assert all(name in json.dumps(capitals) for name in ("City", "Type", "minLength", "anyOf"))


@pytest.mark.parametrize("path", ["/api/chat", CHAT])
async def test_a_name_in_another_case_does_not_get_past_the_route(engines, front, path):
    gateway = await front(engine := await engines(dialect="ollama"))
    await gateway.post(path, {"model": "chat", "messages": [user("Hi")], "stream": False, "MODEL": "secret"})
    assert "secret" not in json.dumps([each.body for each in engine.requests])


@pytest.mark.parametrize("says", [{"tool_call_id": "same"}, {}])
async def test_calls_with_one_id_each_keep_their_result(engines, front, says):
    calls = [{"id": "same", "function": {"name": name, "arguments": {}}} for name in ("time", "weather")]
    results = [{"role": "tool", "tool_name": name, "content": name} | says for name in ("weather", "time")]
    gateway = await front(engine := await engines())
    await chat(gateway, messages=[user("Hi"), {"role": "assistant", "tool_calls": calls}, *results])
    _, called, *answered = engine.requests[-1].body["messages"]
    names = {call["id"]: call["function"]["name"] for call in called["tool_calls"]}
    assert [names[each["tool_call_id"]] for each in answered] == ["weather", "time"]


async def test_a_replys_tool_calls_are_numbered(engines, front):
    calls = [{"index": n, "id": "c", "function": {"name": "weather", "arguments": "{}"}} for n in range(2)]
    script = Script([sse(chunk(tool_calls=calls), chunk("tool_calls"), "[DONE]")])
    *_, called, _ = lines(await chat(await front(await engines(scripts={CHAT: script})), tools=TOOLS))
    assert [call["function"]["index"] for call in called["message"]["tool_calls"]] == [0, 1]


@pytest.mark.parametrize(("settings", "level"), [({}, "high"), ({"overrides": {"reasoning_effort": "low"}}, "low")])
@pytest.mark.parametrize("asked", [{"messages": [user("Hi")]}, {"prompt": "Hi"}])
async def test_a_level_of_thinking_reaches_the_template(engines, front, settings, level, asked):
    gateway = await front(engine := await engines(), **settings)
    await gateway.post(
        "/api/generate" if "prompt" in asked else "/api/chat", {"model": "chat", "think": "high"} | asked
    )
    sent = engine.requests[-1].body
    assert (sent["reasoning_effort"], sent["chat_template_kwargs"]["reasoning_effort"]) == (level, level)


@pytest.mark.parametrize(("abilities", "level"), [({"thinking"}, "low"), (set(), None)])
async def test_a_level_meant_for_the_template_reaches_an_ollama_model_that_thinks(engines, front, abilities, level):
    gateway = await front(engine := await engines(dialect="ollama", abilities=abilities))
    assert (await gateway.chat("chat", chat_template_kwargs={"reasoning_effort": "low"})).whole
    assert engine.requests[-1].body.get("reasoning_effort") == level
