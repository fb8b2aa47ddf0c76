"""A slip in routes.yaml never widens access."""

import asyncio
import hashlib
import json
from pathlib import Path

import pytest

from gateway.config.loading import parse
from gateway.config.mistakes import ConfigError
from gateway.config.reload import Source

START = "lanes: {a: {url: 'http://localhost:1'}}\nroutes: {chat: {lanes: [a]}}\n"
OPS = START + "keys:\n  ops:\n"  # what follows is on line 5
ENVIRONMENT = {"OPS_KEY": "s3cr3t", "EMPTY": ""}
DIGEST = hashlib.sha256(b"s3cr3t").hexdigest()

REFERENCES = [
    "$OPS_KEY", "$ops_key", "$$OPS_KEY", "sk-$OPS_KEY", "$(OPS_KEY)", "$(cat ops.txt)", "%OPS_KEY%", "%(OPS_KEY)s",
    "{{ OPS_KEY }}", "{{ .Values.OPS_KEY }}", "${{ secrets.OPS_KEY }}", "$env:OPS_KEY", "${env:OPS_KEY}",
    "os.environ/OPS_KEY", "os.environ['OPS_KEY']", "process.env.OPS_KEY", "env:OPS_KEY", "{env:OPS_KEY}",
    "!ENV OPS_KEY", "!secret OPS_KEY", "${OPS_KEY:?x}", "${OPS_KEY-x}", "${OPS_KEY:=x}", "${OPS_KEY", "$OPS_KEY}",
    "${ OPS_KEY }", "{$OPS_KEY}", "{OPS_KEY}", "#{OPS_KEY}", "<%= ENV['OPS_KEY'] %>", "${UNSET:-$OPS_KEY}",
    "${UNSET:-${OPS_KEY}}", "/run/secrets/OPS_KEY", "file:OPS_KEY", "`cat OPS_KEY`",
    "sk-$ops_key", "sk-{OPS_KEY}", "sk$KEY", "sk_$KEY1", "Bearer $KEY", "Bearer $OPS", "sk-{ops}", "sk%OPS_KEY%",
    "$OpsKey2", "$OPS,", "sk-$ops_team",
]  # fmt: skip
PLACEHOLDERS = ["<your key>", "sk-<key>", "your-api-key-here", "CHANGE_ME", "OPS_KEY", "sk-...", "None", "<no value>"]
PLACEHOLDERS += ["OPS_KEY_2", "API_KEY2", "API_KEY_OPS", "K8S_TOKEN", "OPS_KEY}"]
SECRETS = [
    DIGEST, f"sk-or-v1-{DIGEST}", "pa$$word", "Xy7$kQ9!%a{", "$9fK!x", "50%off%now", "envoy-1", "a b", "YQ==",
    "$abc123XYZ", "$ecretPassw0rd9x", "PROD_KEY_8F3A9C1D7E", "k9{Tz}4$mQ", "monkey$42",
]  # fmt: skip
HASHES = [prefix + DIGEST for prefix in ("SHA256:", "sha-256:", "sha256=", "sha265:", "sha256 ", "sha256", "sha:")]


def read(text, offline=False, environment=ENVIRONMENT):
    return parse(text.encode(), Path("routes.yaml"), environment, offline=offline)


def complaint(text):
    """It must be the same offline."""
    messages = set()
    for offline in (False, True):
        with pytest.raises(ConfigError) as caught:
            read(text, offline)
        messages.add(str(caught.value))
    (message,) = messages
    return message


@pytest.mark.parametrize(
    ("written", "cause"),
    [(each, "another tool's syntax") for each in REFERENCES]
    + [(each, "another tool's syntax") for each in ("'$KEY'", '"$OPS"', "'%OPS%'")]
    + [(each, "placeholder") for each in [*PLACEHOLDERS, "'changeme'", "${UNSET:-changeme}", "${EMPTY:-changeme}"]]
    + [(each, "exact prefix") for each in [*HASHES, f"{DIGEST}  -"]]
    + [("sk-${EMPTY}", "EMPTY is empty"), ("sk-${UNSET:-}", "UNSET is empty")]
    + [(f"sha256:{hashlib.sha256(b'').hexdigest()}", "empty secret")],
)
def test_text_that_is_no_secret_is_not_taken_for_one(written, cause):
    message = complaint(f"{OPS}    key: {json.dumps(written)}\n")
    assert message.startswith("routes.yaml:5: keys.ops.key: ")
    assert cause in message
    assert written not in message


@pytest.mark.parametrize("written", REFERENCES + PLACEHOLDERS + HASHES)
def test_nor_is_it_without_quotes(written):
    assert written not in complaint(f"{OPS}    key: {written}\n")


@pytest.mark.parametrize("written", ["!ENV OPS_KEY", "!secret ops", "%OPS_KEY%", "{{ OPS_KEY }}"])
def test_yaml_that_another_tool_would_fill_in_is_told_the_syntax(written):
    assert "${NAME}" in complaint(f"{OPS}    key: {written}\n")


@pytest.mark.parametrize("secret", REFERENCES + PLACEHOLDERS)
def test_a_secret_that_looks_like_a_slip_comes_in_by_variable_or_digest(secret):
    digest = hashlib.sha256(secret.encode())
    for written in ("${KEY}", f"sha256:{digest.hexdigest()}"):
        assert read(f"{OPS}    key: {written}\n", environment={"KEY": secret}).keys["ops"].digest == digest.digest()


@pytest.mark.parametrize("secret", SECRETS)
def test_an_ordinary_secret_is_kept(secret):
    assert read(f"{OPS}    key: '{secret}'\n").keys["ops"].key.get_secret_value() == secret


@pytest.mark.parametrize(("written", "secret"), [("$${OPS_KEY}", "${OPS_KEY}"), ("!ENV ${OPS_KEY}", "s3cr3t")])
def test_an_escape_and_a_tagged_variable_mean_what_they_say(written, secret):
    assert read(f"{OPS}    key: {written}\n").keys["ops"].key.get_secret_value() == secret


def test_a_default_that_is_not_used_is_not_judged():
    assert read(f"{OPS}    key: ${{OPS_KEY:-changeme}}\n").keys["ops"].key.get_secret_value() == "s3cr3t"


@pytest.mark.parametrize(("secret", "warns"), [("none", False), ("$abc123XYZ", False), ("$OPS_KEY", True)])
def test_a_servers_key_widens_nothing_so_a_reference_there_is_only_warned_of(caplog, secret, warns):
    config = read(f"lanes: {{a: {{url: 'http://localhost:1', api_key: '{secret}'}}}}")
    assert config.lanes["a"].api_key.get_secret_value() == secret
    assert ("routes.yaml:1: lanes.a.api_key: this looks like a variable" in caplog.text) is warns
    assert secret not in caplog.text


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("routes:", "every route"),
        ("routes:\n      # - chat", "every route"),
        ("routes: null", "every route"),
        ("priority: # low", "any priority"),
        ("max_streams:", "any number of streams"),
        ("<<: {max_streams: }", "any number of streams"),
        ("priority: ${EMPTY}", "EMPTY is empty"),
        ("max_streams: ${UNSET:-}", "UNSET is empty"),
        ("routes: ${EMPTY}", "EMPTY is empty"),
    ],
)
def test_a_restriction_with_no_value_is_not_lifted(setting, cause):
    assert cause in complaint(f"{OPS}    key: k\n    {setting}\n")


def test_an_empty_list_grants_no_route_and_a_written_null_no_limit():
    key = read(f"{OPS}    key: k\n    routes: []\n    max_streams: null\n").keys["ops"]
    assert (key.routes, key.max_streams) == ([], None)


@pytest.mark.parametrize("entries", ["  # ops: {key: k}", "  # ops:\n  #   key: k", "\n#   ops:\n#     key: k"])
def test_keys_that_are_all_commented_out_do_not_open_the_gateway(entries):
    assert "`keys: {}`" in complaint(f"{START}keys:\n{entries}\n")
    assert read(f"{START}keys: {{}}\n{entries}\n").keys == {}


@pytest.mark.parametrize(
    "section",
    [
        "keys:\n# ops: {key: abc}",
        "keys:\n#ops: {key: abc}",
        "keys:\n# ops:\n# key: abc",
        "keys: # {ops: {key: abc}}",
        "keys: {\n  # ops: {key: abc}\n}",
        "keys: {\n# ops: {key: abc},\n  }",
        "keys: { # ops: {key: abc}\n}",
    ],
)
def test_nor_do_they_in_the_first_column_or_inside_braces(section):
    assert "`keys: {}`" in complaint(f"{START}{section}\n")


@pytest.mark.parametrize(
    "section",
    [
        "keys:\n# limits: {max_queue: 5}",
        "keys:\n# limits:\n#   max_queue: 5",
        "keys:\n# To add a key: run pacelane key",
        "keys: # optional",
        "keys: {} # ops: {key: abc}",
        "keys: {\n  # none yet\n}",
    ],
)
def test_other_comments_after_empty_keys_are_no_entries(section):
    assert read(f"{START}{section}\n").keys == {}


def test_routes_that_are_all_commented_out_do_not_give_keys_every_model():
    text = "lanes: {a: {url: 'http://localhost:1'}}\nroutes:\n  # chat: {lanes: [a]}\n"
    assert "`routes: {}`" in complaint(text + "keys: {ops: {key: k}}")
    assert read(text).routes == {}


def test_offline_a_variable_may_be_a_routes_name_but_not_the_list():
    assert read(f"{OPS}    key: k\n    routes: ['${{ROUTE}}']\n", offline=True).keys["ops"].routes
    with pytest.raises(ConfigError, match="write a list"):
        read(f"{OPS}    key: k\n    routes: ${{ROUTES}}\n", offline=True)


async def test_a_reload_that_leaves_keys_blank_keeps_the_old_ones(tmp_path):
    path = tmp_path / "routes.yaml"
    path.write_text(f"{OPS}    key: k\n")
    source, applied = Source(path), []
    path.write_text(f"{START}keys:\n")
    source.ask()
    watching = asyncio.create_task(source.watch(applied.append))
    while not (source.error or applied):
        await asyncio.sleep(0.01)
    watching.cancel()

    assert (applied, list(source.config.keys)) == ([], ["ops"])
    assert "`keys: {}`" in source.error
