"""A client that spoils its own cache."""

from tests.harness.client import user

DOCUMENT = " ".join(f"zq7clause {number}" for number in range(300))


async def ask_with_the_time(gateway, hour, route="chat", headers=None):
    """Gives the record. After the first, each new `hour` is a miss whose cause is the message at index 1."""
    messages = [{"role": "system", "content": "Be brief."}, user(f"It is {hour} o'clock."), user(DOCUMENT)]
    reply = await gateway.chat(route, messages=messages, max_tokens=1, headers=headers)
    assert reply.whole, reply
    return await gateway.record(reply)
