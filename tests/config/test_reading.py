"""A file reads the same however it was saved, and names mean what was typed."""

import hashlib
from pathlib import Path
from textwrap import dedent

import pytest
import trustme

from gateway.config.loading import from_urls, load, parse

CLEAN = dedent("""\
    # Über den Wolken
    lanes:
      a:
        url: http://localhost:8080
        model: 通义
    routes:
      chat: {lanes: [a], floor: 12.5}
    """)


def read(text, *, offline=False, **environment):
    return parse(text if isinstance(text, bytes) else text.encode(), Path("routes.yaml"), environment, offline=offline)


def lane(fields, **options):
    return read(f"lanes:\n  a:\n    url: http://localhost:8080\n    {fields}\n", **options).lanes["a"]


def test_the_smallest_file_gets_the_documented_defaults():
    config = read("lanes: {local: {url: http://localhost:11434}}")
    timeouts = {"connect": 3, "first_token": 600, "idle": 120, "heartbeat": 30, "shutdown": 600}
    assert timeouts.items() <= config.timeouts.model_dump().items()
    assert (config.limits.max_body_bytes, config.limits.max_queue) == (33554432, 1000)
    assert (config.routes, config.keys, config.lanes["local"].gpus) == ({}, {}, None)


def test_the_shipped_file_is_valid_with_no_variables_set():
    assert read((Path(__file__).parents[2] / "routes.yaml").read_bytes()).routes


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\r\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_endings(encoding, newline):
    assert read(CLEAN.replace("\n", newline).encode(encoding)) == read(CLEAN)


@pytest.mark.parametrize(
    "text",
    [
        f"---\n{CLEAN}...\n",
        f"%YAML 1.1\n---\n{CLEAN}",
        CLEAN.rstrip(),
        CLEAN.replace("\n", "  \n"),
        CLEAN.replace("# Über", "#\tÜber"),
        CLEAN + "keys:\n  # none yet\n",
        '{"lanes": {"a": {"url": "http://localhost:8080", "model": "\\u901a\\u4e49", "slots": null}},'
        ' "routes": {"chat": {"lanes": ["a"], "floor": 12.5}}}',
    ],
    ids=["markers", "directive", "no last newline", "trailing spaces", "tab in a comment", "empty section", "json"],
)
def test_other_habits_of_writing(text):
    assert read(text) == read(CLEAN)


@pytest.mark.parametrize(
    "name", ["no", "on", "true", "null", "3.10", "007", "0x1F", "1e3", "2024-01-01", "12:30", "a/b:7b", "url", "prompt"]
)
def test_a_name_is_the_text_that_was_typed(name):
    config = read(
        dedent(f"""\
        lanes:
          {name}:
            url: http://localhost:8080
            model: {name}
        routes:
          {name}:
            lanes:
              - {name}
        keys:
          {name}:
            key: k
            routes:
              - {name}
        """)
    )
    assert config.lanes[name].model == name
    assert config.routes[name].lanes == config.keys[name].routes == [name]


def test_a_secret_that_looks_like_a_number_stays_as_typed():
    assert lane("api_key: 0012.50").api_key.get_secret_value() == "0012.50"


def test_anchors_merge_and_a_lanes_own_keys_win():
    lanes = read(
        dedent("""\
        x-big: &big {slots: 8, context: 4096}
        lanes:
          a: &a {url: "http://localhost:1", slots: 2, gpus: &pair [0, 1]}
          b: {url: "http://localhost:2", <<: *a}
          c: {<<: [*big, *a], gpus: *pair}
        """)
    ).lanes
    assert (lanes["b"].url, lanes["b"].slots) == ("http://localhost:2", 2)
    assert (lanes["c"].url, lanes["c"].slots, lanes["c"].gpus) == ("http://localhost:1", 8, [0, 1])


@pytest.mark.parametrize(
    ("written", "environment", "value"),
    [
        ("${A}", {"A": "x"}, "x"),
        ("${A}-${B}", {"A": "x", "B": "y"}, "x-y"),
        ("${A:-small:latest}", {}, "small:latest"),
        ("${A:-small}", {"A": ""}, "small"),
        ("${A:-small}", {"A": "big"}, "big"),
        ("$${A}", {"A": "x"}, "${A}"),
        ("$A", {"A": "x"}, "$A"),
        ("${A}", {"A": "${B}", "B": "y"}, "${B}"),
        ("${A}", {"A": "a: {b} # c"}, "a: {b} # c"),
        ("m # ${UNSET}", {}, "m"),
    ],
)
def test_variables_are_put_into_values_once(written, environment, value):
    assert lane(f"model: {written}", **environment).model == value


def test_a_variable_can_hold_a_number_or_a_secret_read_from_a_file():
    assert lane("slots: ${SLOTS}", SLOTS="3").slots == 3
    assert lane("api_key: ${KEY}", KEY="abc\n").api_key.get_secret_value() == "abc"


def test_offline_needs_no_variables_or_certificates():
    text = dedent("""\
        lanes:
          a: {url: "${URL}", api_key: "${KEY}", slots: "${SLOTS}", ca_file: absent.pem, gpus: ["${GPU}"]}
        keys:
          one: {key: "${ONE}"}
          two: {key: "sha256:${TWO}"}
        """)
    assert list(read(text, offline=True).keys) == ["one", "two"]


def test_a_config_does_not_show_its_secrets():
    config = read("lanes: {a: {url: http://localhost, api_key: hush}}\nkeys: {k: {key: hush}}")
    assert "hush" not in f"{config!r} {config.model_dump_json()}"


def test_a_hashed_key_equals_the_plain_one():
    def digest(key):
        return read(f"lanes: {{a: {{url: http://localhost}}}}\nkeys: {{k: {{key: '{key}'}}}}").keys["k"].digest

    assert digest(f"sha256:{hashlib.sha256(b'hush').hexdigest().upper()}") == digest("hush")


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_a_url_may_end_in_v1(ending):
    assert read(f"lanes: {{a: {{url: http://localhost:1/llm{ending}}}}}").lanes["a"].url == "http://localhost:1/llm"


def test_all_spellings_of_loopback_are_one_host():
    config = from_urls(
        [f"http://{host}:8080" for host in ("localhost", "LOCALHOST.", "127.0.0.1", "127.1.2.3", "[::1]")]
    )
    assert len(config.lanes) == 5
    assert len({each.machine for each in config.lanes.values()}) == 1


def test_gpus_are_absent_empty_or_ranges():
    assert [lane(fields).gpus for fields in ("slots: 1", "gpus: []", "gpus: [4, 0-2]")] == [None, [], [0, 1, 2, 4]]


def test_a_lane_overrides_only_the_timeouts_that_it_names():
    config = read("lanes: {a: {url: http://localhost, timeouts: {idle: 120}}}\ntimeouts: {idle: 5, first_token: 7}")
    timeouts = config.timeouts_of(config.lanes["a"])
    assert (timeouts.idle, timeouts.first_token) == (120, 7)


def test_a_ca_file_is_found_beside_the_config(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    (tmp_path / "routes.yaml").write_text("lanes: {a: {url: https://localhost, ca_file: ca.pem}}")
    assert load(tmp_path / "routes.yaml").lanes["a"].ca_file == str(tmp_path / "ca.pem")
