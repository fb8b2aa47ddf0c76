"""pacelane key"""

from tests.cli.running import pacelane


async def make_key():
    for_client, for_file = (await pacelane("key")).stdout.splitlines()
    return for_client.split()[-1], for_file.split()[-1]


async def test_the_key_opens_a_gateway_that_holds_only_its_hash(engines, front):
    (key, hashed), (another, _) = await make_key(), await make_key()
    assert len(key) >= 32
    assert key not in hashed
    gateway = await front(await engines(), keys={"ops": {"key": "ops-key", "admin": True}, "app": {"key": hashed}})
    replies = [
        await gateway.chat("chat", headers={"authorization": f"Bearer {each}"}) for each in (key, hashed, another)
    ]
    assert [reply.status for reply in replies] == [200, 401, 401]
