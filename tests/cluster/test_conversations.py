"""A conversation keeps its lane on any replica, and Redis learns nothing of its text."""

import asyncio
import base64
import json

from gateway.cluster.secret import Keyring, Secret
from gateway.core.model.tokens import measure
from gateway.domain import CacheChange, CachedPrompt
from tests.harness import until

OPENINGS = [f"{topic} is the subject of this long document. " * 100 for topic in ("Tea", "Slate", "Rowing", "Moss")]


async def test_a_conversation_keeps_its_lane_on_another_replica(engines, serve, redis):
    speed = {"decode": 100, "prefill": 500}
    lanes = {name: {"url": await engines(slots=4), "speed": speed} for name in "ab"}
    config = {"lanes": lanes, "routes": {"chat": {"lanes": ["a", "b"]}} | {name: {"lanes": [name]} for name in lanes}}
    one, two = await asyncio.gather(*(serve(config, "--redis", redis.url) for _ in range(2)))

    async def agreed():
        state = await redis.send("HGETALL", "{pacelane:v1}:state")
        offers = [json.loads(value) for field, value in state.items() if field.endswith(" secret")]
        return len(offers) == 2 and offers[0]["made_at"] == offers[1]["made_at"]

    await until(agreed)
    for opening, home, (first, second) in zip(OPENINGS, "abba", [(one, two)] * 2 + [(two, one)] * 2, strict=True):
        assert (await first.chat(home, opening, max_tokens=2)).whole
        await second.until_idle()
        reply = await second.chat("chat", opening + "And then?", max_tokens=2)
        assert (await second.record(reply))["lane"] == home


def exchange_offers(**keyrings):
    """Returns all that they have said."""
    said = []
    for _ in range(3):
        for name, keyring in keyrings.items():
            said.append(keyring.offer())
            for other in keyrings.values():
                if other is not keyring:
                    other.hear(name, said[-1])
    return said


def test_replicas_take_the_oldest_secret_and_never_show_it():
    secrets = {name: Secret(made_at=made_at) for name, made_at in (("x", 3), ("y", 1), ("z", 2))}
    oldest = secrets["y"].value
    said = "".join(exchange_offers(**{name: Keyring(name, secret) for name, secret in secrets.items()}))
    assert {secret.value for secret in secrets.values()} == {oldest}
    assert oldest.hex() not in said
    assert base64.b64encode(oldest).decode()[:20] not in said


def test_a_reader_of_redis_cannot_tell_that_two_prompts_are_the_same():
    """Or a reader who is also a client could send a guess, and compare."""
    one, two, stranger = Keyring("x", secret := Secret()), Keyring("y", Secret()), Keyring("z", Secret())
    changes = [
        CacheChange("lane", "1", CachedPrompt(measure(OPENINGS[:1], 1, 0, secret.value).blocks, "", 900, (4000, 900)))
    ]
    exchange_offers(x=one, y=two)
    first, again = one.seal(changes), one.seal(changes)
    assert two.open(first) == two.open(again) == changes
    assert not any(first[start : start + 12] in again for start in range(len(first) - 12))
    assert stranger.open(first) == []
