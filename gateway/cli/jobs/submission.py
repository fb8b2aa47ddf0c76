"""Gives a file of requests one job, however often it is asked to.

The file's digest is kept in the job's metadata, so the job is found again from any machine, with no local state.
"""

import hashlib
import os
from io import BufferedReader
from pathlib import Path

import click
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_fixed

from gateway.cli.admin import Refused
from gateway.cli.jobs import lines
from gateway.cli.jobs.api import Jobs, Json, Patience, is_away, metadata
from gateway.cli.terminal import printable

USUAL_ENDPOINT = "/v1/chat/completions"
UPLOAD_ATTEMPTS = 5  # a proxy may cut every upload of this size, so these are not repeated for ever
MAX_VALUE_LENGTH = 512  # characters in a value of `metadata`


class Source:
    """An open file of requests, as it was when its digest was taken."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.name = printable(path.name)
        self.file = file
        self._version = self._version_now()
        self.digest = hashlib.file_digest(file, "sha256").hexdigest()

    def is_unchanged(self) -> bool:
        return self._version_now() == self._version

    def _version_now(self) -> tuple[int, int]:
        status = os.fstat(self.file.fileno())
        return status.st_size, status.st_mtime_ns


def latest_job(jobs: Jobs, source: Source) -> Json | None:
    return next((job for job in jobs.newest_first() if metadata(job).get("sha256") == source.digest), None)


def submit(jobs: Jobs, patiently: Patience, source: Source, earlier: Json | None, window: str, tag: str | None) -> Json:
    """A job for the file other than `earlier`, which is the latest that it has had."""
    # If the first line names no endpoint, any will do: the gateway then says what is wrong with the file.
    number, first = lines.first(source.file)
    file_id = _upload(jobs, patiently, source)
    labels = {"sha256": source.digest, "file": source.name[:MAX_VALUE_LENGTH]} | ({"tag": tag} if tag else {})
    request = {"input_file_id": file_id, "endpoint": first.url or USUAL_ENDPOINT, "completion_window": window}

    def find_or_create() -> Json:
        # An attempt whose answer was lost may have made the job, and so may the same command in another terminal.
        latest = latest_job(jobs, source)
        if latest and not (earlier and latest["id"] == earlier["id"]):
            return latest
        return jobs.create(request | {"metadata": labels})

    try:
        job = patiently(find_or_create)
    except Refused as refusal:
        jobs.discard(file_id)
        places = {"endpoint": f"The `url` of {source.name}, line {number}: ", "completion_window": "--window: "}
        raise click.ClickException(places.get(refusal.param or "", "") + refusal.message) from None
    if job["input_file_id"] != file_id:
        jobs.discard(file_id)
    return job


def _upload(jobs: Jobs, patiently: Patience, source: Source) -> str:
    def attempt() -> str:
        patiently(lambda: next(jobs.newest_first(), None))  # so that one long restart costs one attempt
        return jobs.upload(source.name, source.file)

    stop = stop_after_attempt(UPLOAD_ATTEMPTS)
    file_id = Retrying(retry=retry_if_exception(is_away), stop=stop, wait=wait_fixed(1), reraise=True)(attempt)
    if not source.is_unchanged():
        jobs.discard(file_id)
        raise click.ClickException(f"{source.name} changed while it was being sent. Run this again once it is whole.")
    return file_id
