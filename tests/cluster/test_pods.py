"""Replicas that discover the same pods share their slots."""

from gateway.config.models import Config
from gateway.domain import Code
from tests.harness import until
from tests.harness.dns import NAME


async def test_replicas_agree_on_pods_whatever_order_dns_gives(engines, dns, redis, join):
    first = await engines(address="127.0.0.2")
    await engines(address="127.0.0.3", port=first.port)
    lane = {"url": f"http://{NAME}:{first.port}", "discover": "dns", "slots": 1}
    config = Config.model_validate({"lanes": {"a": lane}, "routes": {"a": {"lanes": ["a"]}}})
    dns.point("127.0.0.2", "127.0.0.3")
    one = await join(config)
    dns.point("127.0.0.3", "127.0.0.2")
    other = await join(config)
    held = [await one.ask(), await other.ask()]
    assert {each.lane.name for each in held} == {"a@127.0.0.2", "a@127.0.0.3"}
    await until(lambda: all(lane.leases for lane in one.fleet.lanes.values()))
    third = await one.waits(Code.SLOTS)
    other.release(held[1])
    assert (await third).lane.name == held[1].lane.name
