"""pacelane serve: its flags and variables, and what stops it from starting."""

import hashlib
import json
import logging
import socket
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from gateway.domain import Refusal
from gateway.http.access import Access
from tests.cli.running import pacelane, routes_file
from tests.harness.tls import Authority

LANE = "http://lane.invalid"


@pytest.fixture(autouse=True)
def logging_as_it_was():
    handlers, logger = logging.root.handlers[:], logging.getLogger("pacelane")
    yield
    logging.root.handlers[:] = handlers
    logger.setLevel(logging.NOTSET)
    logging.captureWarnings(False)


@pytest.fixture
def started(monkeypatch):
    """What the command would have served, in place of serving: so these tests may name any address."""
    calls = []

    async def serve(source, options):
        calls.append((source, options, options.ledger()))

    monkeypatch.setattr("gateway.cli.serve.serve", serve)
    return calls


async def test_by_default_it_is_on_loopback_with_no_redis(started, tmp_path):
    # Kubernetes sets PACELANE_PORT for a Service of that name.
    await pacelane("serve", "--lane", LANE, XDG_STATE_HOME=str(tmp_path), PACELANE_PORT="tcp://10.0.0.1:80")
    [(_, options, ledger)] = started
    assert (options.host, options.port, options.records, ledger.kind) == ("127.0.0.1", 8400, True, "local")
    assert options.state_dir == tmp_path / "pacelane"


SETTINGS = {
    ("--lane", "PACELANE_LANE"): LANE,
    ("--host", "PACELANE_LISTEN_HOST"): "::1",
    ("--port", "PACELANE_LISTEN_PORT"): "9123",
    ("--state-dir", "PACELANE_STATE_DIR"): "/srv/state",
    ("--log-level", "PACELANE_LOG_LEVEL"): "WARNING",
    ("--redis", "PACELANE_REDIS"): "redis://redis.invalid/2",
    ("--expected-replicas", "PACELANE_EXPECTED_REPLICAS"): "3",
    ("--redis-outage", "PACELANE_REDIS_OUTAGE"): "refuse",
}


@pytest.mark.parametrize("form", ["flags", "variables"])
async def test_each_flag_has_a_variable_and_wins_over_it(started, monkeypatch, form):
    monkeypatch.setattr("gateway.cluster.redis.RedisLedger", lambda *arguments: arguments)
    flags = [part for (flag, _), value in SETTINGS.items() for part in (flag, value) if form == "flags"]
    variables = {variable: "1" if flags else value for (_, variable), value in SETTINGS.items()}
    result = await pacelane("serve", *flags, **variables, PACELANE_REDIS_PASSWORD="s3cr3t")
    assert result.exit_code == 0, result.output
    [(source, options, (client, replicas, refuse, _))] = started
    assert [lane.url for lane in source.config.lanes.values()] == [LANE]
    assert (options.host, options.port, options.state_dir, options.records) == ("::1", 9123, Path("/srv/state"), False)
    redis = client.connection_pool.connection_kwargs
    assert (redis["host"], redis["db"], redis["password"], replicas, refuse) == ("redis.invalid", 2, "s3cr3t", 3, True)


@pytest.mark.parametrize(
    ("host", "keys", "flags", "variable", "starts"),
    [
        ("0.0.0.0", {}, [], None, False),
        ("::", {}, [], "false", False),
        ("", {}, [], None, False),
        ("0.0.0.0", {}, ["--allow-anonymous"], None, True),
        ("0.0.0.0", {}, [], "true", True),
        ("0.0.0.0", {"app": {"key": "s3cr3t"}}, [], None, True),
        ("localhost", {}, [], None, True),
    ],
)
async def test_beyond_loopback_it_needs_keys_or_leave(started, tmp_path, host, keys, flags, variable, starts):
    path = routes_file(tmp_path, lanes={"a": {"url": LANE}}, keys=keys)
    result = await pacelane("serve", "--config", path, "--host", host, *flags, PACELANE_ALLOW_ANONYMOUS=variable)
    assert (result.exit_code, len(started), "--allow-anonymous" in result.stderr) == (not starts, starts, not starts)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--config", "/no/such/routes.yaml"], "--lane URL"),
        (["--lane", "ftp://lane.invalid"], "http"),
        (["--lane", LANE, "--config", "routes.yaml"], "stands in for a routes file"),
        (["--lane", LANE, "--port", "70000"], "--port"),
        (["--lane", LANE, "--redis", "redis.invalid:6379"], "--redis"),
        (["--lane", LANE, "--expected-replicas", "0"], "--expected-replicas"),
    ],
)
async def test_a_bad_flag_is_named(started, flags, words):
    result = await pacelane("serve", *flags)
    assert (result.exit_code > 0, started) == (True, [])
    assert words in result.stderr


async def test_a_port_in_use_is_a_plain_error(engines, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = await pacelane("serve", "--lane", (await engines()).url, "--port", port, "--state-dir", tmp_path)
    assert result.exit_code == 1
    assert f"Cannot listen on 127.0.0.1 port {port}: Address already in use" in result.stderr


async def test_lanes_stand_in_for_a_file_and_the_profile_is_saved_on_the_way_out(engines, serve):
    llama, ollama = await engines(model="one"), await engines(dialect="ollama", model="two")
    gateway = await serve(None, "--lane", llama.url, "--lane", f"{ollama.url}/v1")
    assert {model["id"] for model in (await gateway.get("/v1/models")).json["data"]} >= {"one", "two:latest"}
    assert (await gateway.chat("one", max_tokens=300)).whole
    gateway.process.terminate()
    assert await gateway.exited() == 0
    [path] = (gateway.state_dir / "profiles").iterdir()
    assert json.loads(path.read_text())["about"]["model"] == "one"


@pytest.mark.parametrize("held", ["s3cr3t", "s3cr3t\n", f"sha256:{hashlib.sha256(b's3cr3t').hexdigest()}"])
async def test_beyond_loopback_lanes_get_an_admin_key_from_the_variable(started, held):
    await pacelane("serve", "--lane", LANE, "--host", "0.0.0.0", PACELANE_API_KEY=held)
    [(source, _, _)] = started
    access = Access(source.config, on_loopback=False)
    name, key = access.authenticate({"authorization": "Bearer s3cr3t"})
    assert (name, key.admin) == ("default", True)
    with pytest.raises(Refusal):
        access.authenticate({"authorization": "Bearer other"})


@pytest.mark.parametrize(
    ("held", "words"),
    [(None, "set PACELANE_API_KEY"), (" ", "empty"), ("s3cr3t\u00e9", "ASCII"), ("sha256:s3cr3t", "sha256")],
)
async def test_a_missing_or_unusable_key_is_named_and_not_repeated(started, held, words):
    result = await pacelane("serve", "--lane", LANE, "--host", "0.0.0.0", PACELANE_API_KEY=held)
    assert (result.exit_code, started) == (1, [])
    assert "PACELANE_API_KEY" in result.stderr and words in result.stderr and "s3cr3t" not in result.stderr


@pytest.mark.parametrize("flags", [[], ["--host", "0.0.0.0", "--allow-anonymous"]])
async def test_where_no_key_is_needed_the_variable_adds_none(started, flags):
    await pacelane("serve", "--lane", LANE, *flags, PACELANE_API_KEY="s3cr3t")
    assert [source.config.keys for source, _, _ in started] == [{}]


async def test_the_variable_adds_no_key_to_a_routes_file(started, tmp_path):
    path = routes_file(tmp_path, lanes={"a": {"url": LANE}})
    result = await pacelane("serve", "--config", path, "--host", "0.0.0.0", PACELANE_API_KEY="s3cr3t")
    assert (started, "add `keys`" in result.stderr) == ([], True)


@pytest.fixture
def pem_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = Authority(tmp_path)
    Path("both.pem").write_bytes(authority.key_file.read_bytes() + authority.cert_file.read_bytes())
    key = serialization.load_pem_private_key(authority.key_file.read_bytes(), None)
    for name, each, encryption in [
        ("encrypted.pem", key, serialization.BestAvailableEncryption(b"passphrase")),
        ("other.pem", ec.generate_private_key(ec.SECP256R1()), serialization.NoEncryption()),
        ("other-kind.pem", ed25519.Ed25519PrivateKey.generate(), serialization.NoEncryption()),
    ]:
        Path(name).write_bytes(
            each.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tls-cert cert.pem", "Give both"),
        ("--tls-key key.pem", "Give both"),
        ("--tls-cert absent.pem --tls-key key.pem", "--tls-cert absent.pem cannot be read: No such file"),
        ("--tls-cert cert.pem --tls-key absent.pem", "--tls-key absent.pem cannot be read: No such file"),
        ("--tls-cert key.pem --tls-key cert.pem", "--tls-cert key.pem holds no certificate"),
        ("--tls-cert cert.pem --tls-key cert.pem", "--tls-key cert.pem holds no private key"),
        ("--tls-cert cert.pem --tls-key encrypted.pem", "is encrypted"),
        ("--tls-cert cert.pem --tls-key other.pem", "is not the key of"),
        ("--tls-cert cert.pem --tls-key other-kind.pem", "is not the key of"),
    ],
)
async def test_what_is_wrong_with_a_certificate_or_its_key_is_named(started, pem_files, flags, words):
    result = await pacelane("serve", "--lane", LANE, *flags.split())
    assert (result.exit_code > 0, started) == (True, [])
    assert words in result.stderr


async def test_one_file_may_hold_the_certificate_and_its_key(started, pem_files):
    await pacelane("serve", "--lane", LANE, "--tls-cert", "both.pem", "--tls-key", "both.pem")
    [(_, options, _)] = started
    assert options.certificate is not None
