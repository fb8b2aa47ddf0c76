"""A reload waits for a program that is still writing routes.yaml, as a part of it can look whole."""

import asyncio
import os
import sys

import pytest

from gateway.config.reload import Source

pytestmark = [pytest.mark.virtual_clock, pytest.mark.skipif(sys.platform != "linux", reason="it takes inotify")]

OLD = "lanes: {a: {url: 'http://localhost:1'}}\nkeys:\n  ops: {key: s3cr3t}\n  tax: {key: t4x}\n"
BEGINNING, REST = "  new:\n    key: n3w\n", "    routes: []\n"
LONG = 20  # seconds


@pytest.fixture
async def watched(tmp_path):
    """A source, and the configs that it has applied."""
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "routes.yaml").write_text(OLD)
    (path := tmp_path / "routes.yaml").symlink_to("real/routes.yaml")
    source, applied = Source(path), []
    watching = asyncio.create_task(source.watch(applied.append))
    await asyncio.sleep(1)
    yield source, applied
    watching.cancel()
    await asyncio.wait([watching])


def appending(path):
    return path.open("a"), BEGINNING


def overwriting(path):
    return path.open("w"), OLD + BEGINNING


def making_anew(path):
    """As Vim does."""
    path.resolve().rename(path.with_name("backup"))
    return overwriting(path)


def through_another_name(path):
    """As the host does to a file that is mounted in a container."""
    os.link(path.resolve(), other := path.with_name("other"))
    return overwriting(other)


@pytest.mark.parametrize("begin", [appending, overwriting, making_anew, through_another_name])
async def test_a_new_last_key_is_not_taken_until_its_writer_has_finished(watched, begin):
    source, applied = watched
    file, text = begin(source.path)
    with file:
        print(text, end="", file=file, flush=True)
        await asyncio.sleep(LONG)
        source.ask()
        await asyncio.sleep(LONG)
        assert applied == [] and "still writing" in source.error
        file.write(REST)
    await asyncio.sleep(3)
    assert [config.keys["new"].routes for config in applied] == [[]] and source.error is None


async def test_a_key_that_has_yet_to_be_written_is_not_taken_to_be_removed(watched):
    source, applied = watched
    with source.path.open("w") as file:
        print(OLD.partition("  tax")[0], end="", file=file, flush=True)
        await asyncio.sleep(LONG)
        assert applied == []
    await asyncio.sleep(3)  # it was all that the writer meant
    assert [list(config.keys) for config in applied] == [["ops"]]


async def test_a_file_that_shows_its_end_is_taken_while_it_is_open(watched):
    source, _ = watched
    with source.path.open("a") as file:
        print(BEGINNING + "...", file=file, flush=True)
        await asyncio.sleep(3)
        assert "new" in source.config.keys


async def test_a_finished_edit_is_taken_at_once_while_another_program_reads_the_file(watched):
    source, _ = watched
    with source.path.open():
        source.path.write_text(OLD + BEGINNING)
        source.ask((done := asyncio.Event()).set)
        await done.wait()
        assert "new" in source.config.keys


async def test_a_file_that_is_renamed_into_place_does_not_wait_for_the_old_ones_writer(watched):
    source, _ = watched
    with source.path.open("a") as file:
        print("# begun", file=file, flush=True)
        await asyncio.sleep(1)
        (draft := source.path.with_name("draft")).write_text(OLD + BEGINNING)
        draft.replace(source.path.resolve())
        print("# and going on", file=file, flush=True)
        await asyncio.sleep(3)
        assert "new" in source.config.keys
