"""A server's learned room outlasts a restart of the gateway."""

import pytest

from tests.harness import Client

pytestmark = pytest.mark.virtual_clock


async def rooms(gateway):
    async with Client(gateway.url) as client:  # the gateway's own is closed when it stops
        return {lane["max_loaded"] for lane in (await client.get("/admin/status")).json["lanes"]}


@pytest.mark.parametrize(("damage", "room"), [(None, 1), (b"{", None)])
async def test_a_room_is_known_from_the_start_unless_its_file_is_damaged(engines, serve, damage, room):
    engine = await engines(dialect="ollama", models=["x", "y"], preloaded=False)
    gateway = await serve({"lanes": {"box": {"url": engine.url}}})
    for model in "xy":
        engine.unload()
        await gateway.chat(model)
        await gateway.until_status(lambda now, y=model == "y": [lane["loaded"] for lane in now["lanes"]] == [not y, y])
    assert await rooms(gateway) == {1}

    await gateway.stop()
    if damage:
        (gateway.state_dir / "rooms.json").write_bytes(damage)
    await gateway.start()
    assert await rooms(gateway) == {room}
