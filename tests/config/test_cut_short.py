"""A half-written routes.yaml never widens access at a reload."""

from contextlib import suppress
from pathlib import Path

import pytest

from gateway.config.loading import parse
from gateway.config.mistakes import ConfigError

LANES = "lanes: {a: {url: 'http://localhost:1'}}\n"
ROUTES = """\
routes:
  chat: {lanes: [a]}
  chat-small:
    lanes: [a]
    priority: low
    max_tokens: 500
    overrides:
      temperature: 0
      seed: 1
"""
KEYS = """\
keys:
  ops: {key: s3cr3t, admin: true}
  tax:
    key: t4x-s3cr3t
    max_streams: 20
    quota:
      tokens: 2M
      per: day
    expires: 2099-01-05T10:00:00Z
    routes:
      - chat-small
    priority: low
"""
WHOLE = LANES + ROUTES + KEYS


def read(text, replaces=None):
    return parse(text.encode(), Path("routes.yaml"), {}, replaces=replaces and read(replaces))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (WHOLE, WHOLE),
        (WHOLE, f"# edited\n{WHOLE}".replace("\n", "\r\n")),
        (LANES + KEYS + ROUTES, LANES + KEYS + ROUTES),
        (WHOLE, WHOLE.replace("t4x-s3cr3t", "an0ther")),
    ],
    ids=["saved again", "edited on Windows", "keys first", "a new secret"],
)
def test_no_beginning_of_a_file_grants_more_than_the_whole(old, new):
    running, whole, taken = read(old), read(new), []
    for length in range(len(new) + 1):
        with suppress(ConfigError):
            taken.append(parse(new[:length].encode(), Path("routes.yaml"), {}, replaces=running))
    assert taken[-1] == whole
    for config in taken:
        assert config.keys and config.keys.items() <= whole.keys.items()
        assert config.routes and config.routes.items() <= whole.routes.items()


@pytest.mark.parametrize("keys", ["", "keys:\n", "keys: null\n", "keys:\n  # ops: {key: s3cr3t}\n", "...\n"])
def test_only_empty_braces_drop_all_keys(keys):
    with pytest.raises(ConfigError, match=r"`keys: \{\}`"):
        read(LANES + ROUTES + keys, replaces=WHOLE)
    assert read(LANES + ROUTES + "keys: {}", replaces=WHOLE).keys == {}


def test_the_last_key_keeps_its_limits_under_a_new_name_too():
    with pytest.raises(ConfigError, match=r"keys\.audit: .* without the `priority` .* `\.\.\.`"):
        read(WHOLE.replace("tax:", "audit:").removesuffix("    priority: low\n"), replaces=WHOLE)


@pytest.mark.parametrize("ending", ["...\n", "    priority: null\n", "  new: {key: n3w}", "limits: {}\n"])
def test_a_limit_is_lifted_where_the_file_shows_that_it_was_meant(ending):
    assert read(WHOLE.removesuffix("    priority: low\n") + ending, replaces=WHOLE).keys["tax"].priority is None


def test_the_last_key_can_be_revoked_and_a_new_one_added():
    assert list(read(WHOLE.partition("  tax:")[0], replaces=WHOLE).keys) == ["ops"]
    assert list(read(f"{WHOLE}  new:\n    key: n3w\n", replaces=WHOLE).keys) == ["ops", "tax", "new"]
    with pytest.raises(ConfigError, match="no line break"):
        read(f"{WHOLE}  new:\n    key: n", replaces=WHOLE)
