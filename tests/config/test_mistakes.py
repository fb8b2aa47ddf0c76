"""A mistake in routes.yaml is named with its file, line, key and fix."""

from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config.loading import from_urls, load, parse
from gateway.config.mistakes import ConfigError

LANE = "lanes:\n  a:\n    url: http://localhost:8080\n"  # what follows is on line 4
ROUTE = LANE + "routes:\n  r:\n    lanes: [a]\n"  # what follows is on line 7
HOST = LANE + "hosts:\n  volta:\n"  # what follows is on line 6
SECRET = "s3cr3t-value"


def complaints(text, **environment):
    raw = text if isinstance(text, bytes) else text.encode()
    with pytest.raises(ConfigError) as caught:
        parse(raw, Path("routes.yaml"), environment)
    return str(caught.value).splitlines()


@pytest.mark.parametrize(
    ("text", "line", "key", "fix"),
    [
        (LANE + "rutes: {}", 4, "rutes", "`routes`"),
        (LANE + "    slot: 4", 4, "lanes.a.slot", "`slots`"),
        (LANE + "    API_KEY: k", 4, "lanes.a.API_KEY", "`api_key`"),
        (LANE + "    zzz: 4", 4, "lanes.a.zzz", "context_pool"),
        (LANE + "    experts: {totl: 4}", 4, "lanes.a.experts.totl", "`total`"),
        (LANE + "    timeouts: {heartbeat: 4}", 4, "lanes.a.timeouts.heartbeat", "first_token"),
        (LANE + "    slots: many", 4, "lanes.a.slots", "whole number"),
        (LANE + "    slots: 0", 4, "lanes.a.slots", "1"),
        (LANE + "    context: 32 pages", 4, "lanes.a.context", "32k"),
        (LANE + "    engine: lama", 4, "lanes.a.engine", "llama.cpp"),
        (LANE + "    model: [a, b]", 4, "lanes.a.model", "single value"),
        (LANE + "    gpus: all", 4, "lanes.a.gpus", "0-3"),
        (LANE + "    gpus: [3-1]", 4, "lanes.a.gpus", "0-3"),
        (LANE + "    gpus: [0-99999999]", 4, "lanes.a.gpus", "0-3"),
        (LANE + "    experts: {total: 8, active: 9}", 4, "lanes.a.experts", "`total` (8)"),
        (LANE + "    experts: {total: 8}", 4, "lanes.a.experts", "both"),
        (LANE + "    experts: {max_touched: 50}", 4, "lanes.a.experts.max_touched", "1"),
        (LANE + "    experts: {offloaded: maybe}", 4, "lanes.a.experts.offloaded", "true or false"),
        (LANE + "    speed: 40", 4, "lanes.a.speed", "mapping"),
        (LANE + "    speed: {decode: 0}", 4, "lanes.a.speed.decode", "greater than 0"),
        (LANE + "    ca_file: missing.pem", 4, "lanes.a.ca_file", "PEM"),
        (LANE + "    api_key: ${UNSET}", 4, "lanes.a.api_key", "UNSET is not set"),
        (LANE + "    url: http://localhost:8081", 4, "lanes.a.url", "first on line 3"),
        (LANE + "  a: {url: http://localhost:8081}", 4, "lanes.a", "duplicate"),
        (LANE + "  b: {model: m}", 4, "lanes.b.url", "required"),
        (LANE + "  b:", 4, "lanes.b.url", "required"),
        (LANE + "  b: http://localhost:8081", 4, "lanes.b", "mapping"),
        (LANE + "  b: {url: localhost:8081}", 4, "lanes.b.url", "http://"),
        (LANE + "  b: {url: 'http://localhost:99999'}", 4, "lanes.b.url", "http://"),
        (LANE + "  b: {url: 'http://[::1'}", 4, "lanes.b.url", "http://"),
        (LANE + "  b: {url: 'http://127.0.0.256:8080'}", 4, "lanes.b.url", "http://"),
        (LANE + "timeouts: {idle: 30 MiB}", 4, "timeouts.idle", "90s"),
        (LANE + "timeouts:\n  idle: 1,5", 5, "timeouts.idle", "comma"),
        (LANE + "    context: 32.000", 4, "lanes.a.context", "thousands separator"),
        (LANE + "    context: 32,768", 4, "lanes.a.context", "thousands separator"),
        (LANE + "    context: 32.000 tokens", 4, "lanes.a.context", "thousands separator"),
        (LANE + "limits: {max_queue: 1.000}", 4, "limits.max_queue", "thousands separator"),
        (LANE + "  b: {url: http://localhost, gpus: 0,1}", 4, "lanes.b", "[0, 1]"),
        (LANE + "    gpus: ${GPUS:-}", 4, "lanes.a.gpus", "empty"),
        (LANE + "    model: \u201cqwen\u201d", 4, "lanes.a.model", "curly"),
        (LANE + "routes: {r: {lanes: [\u2018a\u2019]}}", 4, "routes.r.lanes[0]", "curly"),
        (LANE + "routes:\n  \u201cr\u201d: {lanes: [a]}", 5, "routes", "curly"),
        (HOST + "    nvlink: [[0, 1], 2]", 6, "hosts.volta.nvlink[1]", "[[0, 1], [2, 3]]"),
        (LANE + "    gpus: 3,4\n    host: v\nhosts: {v: {gpus: {0-3: V100}}}", 4, "lanes.a.gpus", "no GPU 4"),
        (LANE + "limits: {max_queue: -1}", 4, "limits.max_queue", "0"),
        (LANE + "version: 2", 4, "version", "upgrade"),
        (LANE + "routes: {r: {floor: 4}}", 4, "routes.r", "`lanes`"),
        (LANE + "routes: {r: {lanes: a}}", 4, "routes.r.lanes", "list"),
        (ROUTE + "    floor: -1", 7, "routes.r.floor", "0"),
        (ROUTE + "    floor: nan", 7, "routes.r.floor", "finite"),
        (ROUTE + "    priority: urgent", 7, "routes.r.priority", "high"),
        (ROUTE + "    continuation: true", 7, "routes.r.continuation", "same-model"),
        (ROUTE + "    fallback: [a]", 7, "routes.r.fallback[0]", "twice"),
        (ROUTE + "    fallback:\n      - aa", 8, "routes.r.fallback[0]", "`a`"),
        (ROUTE + "  s: {lanes: [a], aliases: [r]}", 7, "routes.s.aliases[0]", "rename"),
        (ROUTE + "keys: {k: {key: x, routes: [rr]}}", 7, "keys.k.routes[0]", "`r`"),
        (ROUTE + "keys: {k: {key: ''}}", 7, "keys.k.key", "empty"),
        (ROUTE + "keys: {k: {admin: true}}", 7, "keys.k.key", "required"),
        (ROUTE + "keys: {k: {key: 'sha256:abc'}}", 7, "keys.k.key", "64 hex"),
        (ROUTE + "keys:\n  j: {key: x}\n  k: {key: x}", 9, "keys.k.key", "`j`"),
        (HOST + "    gpus: {0-3: V100, 3: V100}", 6, "hosts.volta.gpus", "once"),
        (HOST + "    gpus: {first: V100}", 6, "hosts.volta.gpus", "0-3"),
        (HOST + "    gpus: {0: {nme: V100}}", 6, "hosts.volta.gpus.0.nme", "`name`"),
        (HOST + "    gpus: {0-3: V100}\n    nvlink: [[3, 4]]", 7, "hosts.volta.nvlink[0]", "no GPU 4"),
        (LANE + "    host: volt\nhosts: {volta: {}}", 4, "lanes.a.host", "`volta`"),
        (LANE + "    gpus: [4]\n    host: v\nhosts: {v: {gpus: {0-3: V100}}}", 4, "lanes.a.gpus", "0-3"),
        ("lanes: {}", 1, "lanes", "at least one"),
        ("timeouts: {idle: 1}", 1, "lanes", "required"),
    ],
)
def test_one_mistake_is_one_line_with_its_place_and_fix(text, line, key, fix):
    (complaint,) = complaints(text)
    place = f"routes.yaml:{line}: {key}: "
    assert complaint.startswith(place)
    assert fix in complaint.removeprefix(place)


def test_every_kind_of_mistake_is_shown_at_once_in_line_order():
    text = dedent("""\
        lanes:
          a:
            url: localhost
            slot: 4
            api_key: ${UNSET}
            context: 1
            context: 2
        routes:
          r:
            lanes: [b]
            floor: fast
        keys:
          k: {key: x, routes: [s]}
        """)
    assert [int(line.split(":")[1]) for line in complaints(text)] == [3, 4, 5, 7, 10, 11, 13]


@pytest.mark.parametrize(
    ("text", "line", "fix"),
    [
        ("", 1, "empty"),
        ("# only a comment\n", 1, "empty"),
        ("- a\n- b\n", 1, "mapping"),
        ("just words", 1, "mapping"),
        ("lanes:\n\ta: {url: http://localhost}", 2, "tab"),
        (LANE + "  \tslots: 4", 4, "tab"),
        (LANE + "   slots: 4", 4, "indentation"),
        (LANE + "    model: 'm", 4, "quotes"),
        (LANE + "    gpus: [0, 1", 4, "brackets"),
        (LANE + "    speed: *fast", 4, "alias"),
        (LANE + "    <<: text", 4, "anchor"),
        (LANE + "    model: a\x07b", 4, "control character"),
        (LANE + "---\n" + LANE, 4, "document"),
        (LANE + "keys: {k: {key: ${KEY}}}", 4, "quotes"),
        ((LANE + "    model: café").encode("latin-1"), 4, "UTF-8"),
        ((LANE + "    model: a\x07b").encode("utf-16"), 4, "control character"),
        (LANE.encode("utf-16-le"), 1, "UTF-8"),
        (LANE.encode("utf-32"), 1, "UTF-8"),
    ],
)
def test_a_file_that_cannot_be_read_says_where_and_why(text, line, fix):
    (complaint,) = complaints(text, KEY="k")
    assert complaint.startswith(f"routes.yaml:{line}: ")
    assert fix in complaint


@pytest.mark.parametrize("text", [LANE + "    slot:", LANE + "  b: {url: http://localhost, slots:4}"])
def test_an_unknown_key_with_no_value_is_not_passed_over(text):
    (complaint,) = complaints(text)
    assert complaint.startswith("routes.yaml:4: ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_line_numbers_hold_in_a_file_saved_on_windows(encoding):
    (complaint,) = complaints((LANE + "    slot: 4\n").replace("\n", "\r\n").encode(encoding))
    assert complaint.startswith("routes.yaml:4: lanes.a.slot")


@pytest.mark.parametrize(
    "text",
    [
        "lanes: &loop {a: *loop}",
        "lanes: &loop {<<: *loop}",
        "lanes: " + "[" * 600 + "]" * 600,
        "x-0: &a0 [a, a, a, a, a, a, a, a]\n"
        + "".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12))
        + "lanes: *a11",
    ],
    ids=["loop", "merged loop", "deep", "multiplied"],
)
def test_runaway_structure_is_refused(text):
    (complaint,) = complaints(text)
    assert "nests" in complaint or "anchor" in complaint


@pytest.mark.parametrize(
    "text",
    [
        LANE + f"    apikey: {SECRET}",
        LANE + f"    api_key: [{SECRET}]",
        LANE + f"    api_key: {SECRET}é",
        LANE + f"    api_key: '{SECRET}",
        LANE + f"    api_key: {SECRET}: more",
        LANE + f"    api_key: *{SECRET}",
        LANE + f"    api_key: {SECRET}\n    api_key: {SECRET}",
        LANE + f"\tapi_key: {SECRET}",
        LANE + "    slots: ${KEY}",
        LANE + f"  b: {{url: 'http://me:{SECRET}@localhost'}}",
        LANE + f"  b: {{url: 'http://localhost?key={SECRET}'}}",
        LANE + f"keys: {{k: {SECRET}}}",
        LANE + f"keys: [{SECRET}]",
        LANE + f"keys: {{k: {{key:{SECRET}}}}}",
        LANE + f"keys: {{k: {{key: 'sha256:{SECRET}'}}}}",
        LANE + "keys: {j: {key: '${KEY}'}, k: {key: '${KEY}'}}",
    ],
    ids=lambda text: text.removeprefix(LANE).strip(),
)
def test_a_secret_is_never_repeated(text):
    assert SECRET not in "\n".join(complaints(text, KEY=SECRET))


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.yaml: .*--lane"):
        load(tmp_path / "absent.yaml")
    with pytest.raises(ConfigError, match="directory"):
        load(tmp_path)


def test_a_bad_lane_flag_shows_a_good_one():
    with pytest.raises(ConfigError, match=r"--lane: .*http://"):
        from_urls(["localhost:11434"])


FULL = dedent("""\
    hosts: {v: {gpus: {0-3: V100}, nvlink: [[0, 1]], agent: "http://localhost:8401"}}
    lanes: {a: {url: "http://localhost", host: v, gpus: [0], experts: {total: 8, active: 2}, speed: {decode: 9}}}
    routes:
      r: {lanes: [a], fallback: [], aliases: [x], floor: 4}
      d: {dispatch: {ask: r, choices: {r: Anything}, default: r}}
      s: {steps: [{name: n, route: r, prompt: "{input}", require: ok}], reply: "{n}"}
    keys: {k: {key: secret, routes: [r]}}
    """)
SHAPES = ["[]", "{}", "~", "x", "-1", "[[x]]", "[{x: y}]", "{x: [y]}", "{x: {y: z}}", "[~]", "''", '"${UNSET}"']


def replacements(text):
    """The text with each of its values in turn left as a `%s`."""
    for start in (at + 2 for at in range(len(text)) if text.startswith(": ", at)):
        depth, end = 0, start
        while depth or text[end] not in ",}]\n":
            depth += (text[end] in "{[") - (text[end] in "}]")
            end += 1
        yield f"{text[:start]}%s{text[end:]}"


def read_or_complain(raw, offline):
    try:
        assert parse(raw, Path("routes.yaml"), {}, offline=offline).lanes
    except ConfigError as error:
        assert all(mistake.message for mistake in error.mistakes)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_value_of_any_shape_anywhere_never_crashes_the_reader(shape):
    for template in replacements(FULL):
        read_or_complain((template % shape).encode(), offline="$" in shape)


@given(st.integers(0, len(FULL)), st.integers(0, 30), st.binary(max_size=4))
def test_a_damaged_file_never_crashes_the_reader(start, length, junk):
    raw = FULL.encode()
    read_or_complain(raw[:start] + junk + raw[start + length :], offline=False)
