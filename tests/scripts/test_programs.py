import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import programs
from scripts.cache import Unavailable
from scripts.testing import require

# Stands in for `micromamba create`: notes its arguments, and puts an `ollama` under the prefix.
MICROMAMBA = f"""
echo "$@" >> "$0.calls"
while [ "$1" != --prefix ]; do shift; done
{shutil.which("mkdir")} -p "$2/bin"
{shutil.which("sleep")} 0.1
{shutil.which("cp")} "$0" "$2/bin/ollama"
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The only directory on PATH of a machine with no programs and an empty cache."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", str(directory))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(programs, "SYSTEM_DIRECTORY", str(tmp_path / "sbin"))
    return directory


def script(file, body=""):
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}")
    file.chmod(0o755)
    return file


def test_a_program_on_path_wins_over_the_cache(path):
    script(path / "micromamba", MICROMAMBA)
    programs.find("ollama")
    own = script(path / "ollama")

    assert programs.find("ollama") == own


def test_a_server_in_the_system_directory_is_found(path, tmp_path):
    haproxy = script(tmp_path / "sbin" / "haproxy")

    assert programs.find("haproxy") == haproxy


def test_parallel_callers_install_once_and_only_from_conda_forge(path, tmp_path):
    script(path / "micromamba", MICROMAMBA)

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(programs.find, ["ollama"] * 4))

    assert found == {tmp_path / "cache/pacelane/programs/ollama/bin/ollama"}
    [call] = (path / "micromamba.calls").read_text().splitlines()
    assert "--override-channels --channel conda-forge ollama=" in call


def test_a_cached_program_needs_no_micromamba(path):
    micromamba = script(path / "micromamba", MICROMAMBA)
    installed = programs.find("ollama")
    micromamba.unlink()

    assert programs.find("ollama") == installed


def test_a_failed_install_gives_the_reason_and_is_not_taken_for_a_finished_one(path):
    script(path / "micromamba", MICROMAMBA + "echo disk full >&2; exit 1")
    with pytest.raises(Unavailable, match="disk full"):
        programs.find("ollama")

    script(path / "micromamba", MICROMAMBA)

    assert programs.find("ollama").exists()
    assert len((path / "micromamba.calls").read_text().splitlines()) == 2


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip.Exception), ("true", pytest.fail.Exception)])
@pytest.mark.parametrize(("name", "advice"), [("ollama", "micromamba"), ("chromium", "package manager")])
def test_a_missing_program_skips_a_test_but_fails_it_in_ci(path, monkeypatch, ci, outcome, name, advice):
    monkeypatch.setenv("CI", ci)

    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
        require(name)

    assert raised.type is outcome
    assert f"{name} is not on PATH" in str(raised.value)
    assert advice in str(raised.value)
