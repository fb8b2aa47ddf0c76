"""Files and jobs stay with whoever made them, whatever becomes of a key's name and secrets."""

import asyncio
import hashlib

import pytest

from gateway.jobs.checker import Checker
from gateway.jobs.store import files
from gateway.simulator import Curve
from tests.harness import chat_config, jobs, until
from tests.jobs import echo

pytestmark = pytest.mark.virtual_clock

ANN, BEN, NEW = "anns-secret", "bens-secret", "a-new-secret"
OPS = {"ops": {"key": "the-operators-key", "admin": True}}
REMOVED = {}


def bearer(secret):
    return {"authorization": f"Bearer {secret}"}


def tax(key, **settings):
    return {"tax": {"key": key, **settings}}


def hashed(secret):
    return f"sha256:{hashlib.sha256(secret.encode()).hexdigest()}"


@pytest.fixture
async def office(engines, serve):
    """A gateway whose key `tax` is Ann's, its engine, and `await change(keys)`, which reloads or restarts it."""
    engine = await echo.start(engines, curve=Curve({1: 5}))
    gateway = await serve(chat_config(engine, keys=OPS | tax(ANN)), headers=bearer(OPS["ops"]["key"]))

    async def change(keys, restart=False):
        config = chat_config(engine, keys=OPS | keys)
        if not restart:
            await gateway.reload(config)
            return
        await gateway.end()
        gateway.write_config(config)
        await gateway.start()
        await gateway.get("/admin/jobs")

    return gateway, engine, change


async def visible(gateway, secret):
    replies = [await gateway.get(path, bearer(secret)) for path in ("/v1/batches", "/v1/files")]
    return [each["id"] for reply in replies for each in reply.json["data"]]


@pytest.mark.parametrize("restart", [False, True], ids=["reloads", "restarts"])
@pytest.mark.parametrize(
    ("changes", "secret", "is_ann"),
    [
        ([tax(NEW, second_key=ANN), tax(NEW)], NEW, True),
        ([tax(BEN), tax(NEW)], NEW, True),
        ([tax(hashed(ANN))], ANN, True),
        ([REMOVED, tax(hashed(ANN)), tax(NEW)], NEW, True),
        ([tax(NEW), REMOVED, tax(NEW)], NEW, True),
        ([REMOVED, tax(NEW, second_key=ANN)], NEW, True),
        ([{"taxes": {"key": ANN}}, tax(ANN)], ANN, True),
        ([{"taxes": {"key": ANN}}], ANN, False),
        ([REMOVED, tax(BEN)], BEN, False),
        ([REMOVED, tax(BEN), tax(NEW)], NEW, False),
        ([tax(ANN) | {"ben": {"key": BEN}}, tax(BEN)], BEN, False),
    ],
    ids=[
        "rotated",
        "replaced twice",
        "hashed",
        "restored and then replaced",
        "replaced and then restored",
        "restored with a new secret too",
        "renamed and back",
        "renamed",
        "given to another",
        "given to another who replaces it",
        "another key takes its name",
    ],
)
async def test_only_the_same_owner_sees_old_files_and_jobs(office, changes, secret, is_ann, restart):
    gateway, _, change = office
    await jobs.ended(gateway, await jobs.submit(gateway, echo.lines(1), bearer(ANN)), bearer(ANN))
    anns = await visible(gateway, ANN)
    assert len(anns) == 3
    for keys in changes:
        await change(keys, restart)
    assert await visible(gateway, secret) == (anns if is_ann else [])


async def test_a_new_owner_reaches_nothing_and_runs_nothing_of_the_old_one_who_can_come_back(office):
    gateway, engine, change = office
    lines = echo.lines(40)
    job = await jobs.until_answered(gateway, await jobs.submit(gateway, lines, bearer(ANN)), 1, bearer(ANN))
    anns = await visible(gateway, ANN)
    await change(REMOVED)
    await change(tax(BEN))
    await gateway.until_idle()
    sent = echo.asked(engine)

    source, output, batch = (f"/v1/files/{job['input_file_id']}", f"/v1/files/{job['output_file_id']}", job["id"])
    calls = [("GET", f"{source}/content"), ("GET", f"{output}/content"), ("DELETE", source)]
    for method, path in [*calls, ("GET", f"/v1/batches/{batch}"), ("POST", f"/v1/batches/{batch}/cancel")]:
        async with gateway.open(method, path, None, bearer(BEN)) as reply:
            assert reply.status == 404, (method, path)
    assert (await jobs.create(gateway, job["input_file_id"], bearer(BEN))).status == 404
    await asyncio.sleep(30)
    assert echo.asked(engine) == sent
    [old] = (await gateway.get("/admin/jobs")).json["jobs"]
    assert (old["key"], old["waiting_for"]) == ("tax", "Its key is no longer in routes.yaml.")
    bens = echo.lines(3, "Ben's question")
    await echo.assert_completes(gateway, await jobs.submit(gateway, bens, bearer(BEN)), bens, bearer(BEN))

    await change(tax(ANN))
    await echo.assert_completes(gateway, job, lines, bearer(ANN))
    assert await visible(gateway, ANN) == anns


async def test_the_store_has_no_secret_nor_its_digest(office):
    gateway, _, _ = office
    await jobs.submit(gateway, echo.lines(1), bearer(ANN))
    stored = b"".join(path.read_bytes() for path in gateway.state_dir.glob("jobs.*"))
    digest = hashlib.sha256(ANN.encode())
    assert b"tax" in stored
    assert not [each for each in (ANN.encode(), digest.digest(), digest.hexdigest().encode()) if each in stored]


async def test_a_keys_many_files_do_not_put_off_the_checking_of_anothers(office, monkeypatch):
    gateway, _, change = office
    await change(tax(ANN) | {"ben": {"key": BEN}})
    with monkeypatch.context() as busy:
        busy.setattr(Checker, "check_all", lambda *_: asyncio.sleep(0))
        for _ in range(8):
            await jobs.submit(gateway, b"not JSON", bearer(ANN), completion_window="1s")
        await jobs.submit(gateway, b"not JSON", bearer(BEN))
    checked = []

    async def read(checker, job, chunks):
        checked.append(job.completion_window)
        return await original(checker, job, chunks)

    original = Checker._read
    monkeypatch.setattr(Checker, "_read", read)
    await until(lambda: len(checked) == 9)
    assert "24h" in checked[:2]


async def test_a_job_is_not_checked_against_the_routes_of_a_new_owner(office, monkeypatch):
    gateway, _, change = office
    lines = echo.lines(2)
    with monkeypatch.context() as busy:
        busy.setattr(Checker, "check_all", lambda *_: asyncio.sleep(0))
        job = await jobs.submit(gateway, lines, bearer(ANN))
        await change(REMOVED)
        await change(tax(BEN, routes=[]))
    await asyncio.sleep(5)
    [old] = (await gateway.get("/admin/jobs")).json["jobs"]
    assert (old["status"], old["waiting_for"]) == ("validating", "Its key is no longer in routes.yaml.")
    await change(tax(ANN))
    await echo.assert_completes(gateway, job, lines, bearer(ANN))


async def test_the_expiry_of_long_jobs_does_not_put_off_erasing_a_deleted_file(office, monkeypatch):
    gateway, _, _ = office
    file = (await jobs.upload(gateway, echo.lines(1), bearer(ANN))).json
    is_unerased = []

    def expire_some(connection):
        """It has ten steps to go, and the file is deleted during the first."""
        if not is_unerased:
            files.discard_upload(connection, file["id"])
        is_unerased.append(files.any_deleted(connection))
        return len(is_unerased) < 10

    monkeypatch.setattr("gateway.jobs.store.lines.expire_some", expire_some)
    await until(lambda: len(is_unerased) >= 10)
    assert is_unerased[:3] == [True, False, False]
