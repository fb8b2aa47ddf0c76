"""Requests that bypass the gateway, on a real llama.cpp."""

import asyncio

from scripts import engines
from scripts.models import NAME
from tests.harness import Client, chat_config, until

ENDLESS = {"max_tokens": 1500, "ignore_eos": True}


async def test_replicas_count_the_outsider_and_not_each_other(model, own, serve, redis):
    engine = own(engines.llama_cpp("--model", model.gguf, slots=4))
    replicas = [await serve(chat_config({"url": engine.url}), "--redis", redis.url) for _ in range(2)]

    async def client(replica):
        return [await replica.record(await replica.chat("chat", max_tokens=4, stream=True)) for _ in range(3)]

    for replica in replicas:
        await replica.until_status(lambda status: status["ledger"]["connected"])
    async with Client(engine.url) as direct, direct.running(NAME, **ENDLESS):
        for replica in replicas:
            await replica.until_status(lambda status: status["lanes"][0]["outside_streams"] == 1)
        first, second = await asyncio.gather(*map(client, replicas))
    assert max(record["outside_streams"] for record in first + second) == 1
    for replica in replicas:
        await replica.until_status(lambda status: status["lanes"][0]["outside_streams"] == 0)


async def test_a_model_falls_asleep_and_is_not_woken_by_looking(model, own, serve):
    engine = own(engines.llama_cpp("--model", model.gguf, "--sleep-idle-seconds", "2"))
    gateway = await serve(chat_config({"url": engine.url}))
    assert (await gateway.chat("chat", max_tokens=1)).whole
    async with Client(engine.url) as direct:

        async def is_asleep():
            return (await direct.get("/props")).json["is_sleeping"]

        await until(is_asleep)
        await gateway.until_status(lambda status: not status["lanes"][0]["loaded"])
        assert await is_asleep()
