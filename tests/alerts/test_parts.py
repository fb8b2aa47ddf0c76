import asyncio
from pathlib import Path

import pytest

from gateway.alerts import wording
from gateway.alerts.memory import Memory
from gateway.alerts.news import Sight, Topic
from gateway.alerts.webhook import MOST_WAITING, Webhook
from gateway.cluster.alerts import AlertBoard
from gateway.cluster.link import connect
from gateway.cluster.names import DEFAULT_NAMES
from gateway.config.loading import parse
from gateway.config.mistakes import ConfigError
from gateway.config.models import Alerts
from tests.alerts.receiver import SECRET
from tests.cli.running import pacelane
from tests.cluster.test_rights import make_user
from tests.harness import chat_config

FILE = b"lanes: {a: {url: http://localhost:1}}\nalerts:\n  webhook: ${HOOK}\n"
DOWN = {"a": Sight({"lane": "a"})}


@pytest.mark.parametrize("url", ["", SECRET, f"ftp://x/{SECRET}", f"http://x:99999/{SECRET}", f"http://x/{SECRET} y"])
def test_a_bad_address_is_refused_and_not_repeated(url):
    with pytest.raises(ConfigError, match="write a whole address") as error:
        parse(FILE, Path("routes.yaml"), {"HOOK": url})
    assert SECRET not in str(error.value)


def test_the_address_is_a_secret_that_an_offline_check_does_not_need():
    assert SECRET not in repr(parse(FILE, Path("routes.yaml"), {"HOOK": f"https://x/{SECRET}\n"}))
    assert parse(FILE, Path("routes.yaml"), {}, offline=True).alerts.webhook is None


def test_only_so_many_alerts_wait():
    webhook = Webhook(Alerts(webhook="http://127.0.0.1:1"))
    for _ in range(MOST_WAITING + 7):
        webhook.send(wording.test())
    assert (webhook.status()["waiting"], webhook.lost) == (MOST_WAITING, 7)


def test_replicas_that_disagree_about_a_lane_do_not_contradict_each_other():
    topic, news = Topic(), []
    for now in range(1000, 2000, 2):
        for sights in (DOWN, {}):
            news += [*topic.begin(sights, now), *topic.end(0, now)]
    assert news == [{"lane": "a", "relapses": 0}]


async def test_of_replicas_with_the_same_news_one_is_first_with_the_manuals_rights(redis):
    async with connect(await make_user(redis), None) as client:
        memories = [Memory(AlertBoard(client, DEFAULT_NAMES), None) for _ in range(3)]
        drafts = [await memory.draft() for memory in memories]
        assert all(draft.lanes.begin(DOWN, 1000) for draft in drafts)
        assert sorted(await asyncio.gather(*map(Memory.commit, memories, drafts))) == [False, False, True]
        assert not any([(await memory.draft()).lanes.begin(DOWN, 2000) for memory in memories])


async def test_replicas_tell_an_event_once_and_still_tell_without_redis(engines, serve, redis, receiver):
    def config(**tokens):
        keys = {name: {"key": name * 8, "quota": {"tokens": size, "per": "month"}} for name, size in tokens.items()}
        return chat_config(engine, keys=keys | {"ops": {"key": "ops-" * 8, "admin": True}}, alerts=hook)

    engine, hook, env = await engines(), {"webhook": "${HOOK}"}, {"HOOK": receiver.url}
    one, other = await asyncio.gather(*(serve(config(tax=1), "--redis", redis.url, env=env) for _ in range(2)))
    tax = {"authorization": f"Bearer {'tax' * 8}"}
    assert (await one.chat("chat", headers=tax)).whole
    await receiver.until("quota_spent")
    assert (await other.chat("chat", headers=tax)).status == 429
    await asyncio.sleep(2.5)  # in which the other replica looks too
    await receiver.until("quota_spent")

    redis.kill()
    alone = await serve(config(hr_=1), "--redis", redis.url, env=env)
    assert (await alone.chat("chat", headers={"authorization": f"Bearer {'hr_' * 8}"})).whole
    assert (await receiver.until("quota_spent", "quota_spent"))["quotas"][0]["key"] == "hr_"
    assert (await pacelane("alert", "--url", alone.url, "--key", "ops-" * 8)).exit_code == 0
    assert receiver.events[-1] == "test"
    assert SECRET not in one.log + other.log + alone.log
