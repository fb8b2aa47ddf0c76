"""Routes are the models that clients see."""

from urllib.parse import quote


async def listing(gateway):
    return {card["id"]: card for card in (await gateway.get("/v1/models")).json["data"]}


async def test_routes_and_aliases_are_listed_with_the_real_context_even_when_down(engines, front):
    engine = await engines(context=4096)
    gateway = await front(engine, aliases=["gpt-4o"])
    await engine.kill()
    cards = await listing(gateway)
    assert set(cards) == {"chat", "gpt-4o"}
    assert (cards["chat"]["object"], cards["chat"]["context_length"]) == ("model", 4096)
    assert (await gateway.get("/v1/models/chat")).json == cards["chat"]
    missing = await gateway.get("/v1/models/chta")
    assert (missing.status, missing.code) == (404, "model_not_found")


async def test_a_reply_has_the_name_that_the_client_sent(engines, front):
    names = ["meta/llama-3.1:8b", "通义 千问", 'a"b\\c', "50%"]
    engine = await engines(dialect="vllm", model="served")
    gateway = await front(engine, aliases=names)
    for name in names:
        reply = await gateway.chat(name, stream=True)
        assert {event["model"] for event in reply.events} == {name}
        assert engine.requests[-1].body["model"] == "served"
        assert (await gateway.get(f"/v1/models/{quote(name)}")).json["id"] == name


async def test_with_no_routes_each_model_is_offered_under_its_own_name(engines, configure):
    many, one = await engines(dialect="ollama", models=["x", "y:7b"]), await engines(model="z")
    gateway = await configure({"lanes": {"many": many, "one": one}})
    assert set(await listing(gateway)) == {"x:latest", "y:7b", "z"}
    for name in ("x", "x:latest", "y:7b", "z"):
        assert (await gateway.chat(name)).whole
    assert [request.body["model"] for request in many.requests] == ["x:latest", "x:latest", "y:7b"]


async def test_two_servers_of_one_model_are_one_route(engines, configure):
    a, b = await engines(), await engines()
    gateway = await configure({"lanes": {"a": a, "b": b}})
    assert list(await listing(gateway)) == ["m"]
    await a.kill()
    assert (await gateway.chat("m")).lane == "b"


async def test_a_route_can_name_one_model_of_a_server(engines, configure):
    engine = await engines(dialect="ollama", models=["x", "y"])
    gateway = await configure({"lanes": {"box": engine}, "routes": {"chat": {"lanes": ["box/y"]}}})
    assert (await gateway.chat("chat")).whole
    assert engine.requests[0].body["model"] == "y:latest"


async def test_a_lane_named_in_any_script_can_answer(engines, configure):
    gateway = await configure({"lanes": {"车道": await engines()}, "routes": {"chat": {"lanes": ["车道"]}}})
    reply = await gateway.chat("chat")
    assert (reply.whole, (await gateway.record(reply))["lane"]) == (True, "车道")


async def test_lane_flags_stand_in_for_a_file(engines, serve):
    a, b = await engines(model="x"), await engines(dialect="vllm", model="y")
    gateway = await serve(None, "--lane", a.url, "--lane", f"{b.url}/v1")
    assert set(await listing(gateway)) == {"x", "y"}
    assert (await gateway.chat("y")).whole
