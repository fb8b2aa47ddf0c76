"""The calls that `pacelane jobs` makes to the Files and Batch APIs."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, TypeVar
from urllib.parse import quote, urlencode

import click
from tenacity import RetryCallState, Retrying, retry_if_exception, wait_exponential

from gateway.cli.admin import Admin, Refused, Unreachable
from gateway.cli.terminal import printable

Json = dict[str, Any]
T = TypeVar("T")

ENDED = ("completed", "failed", "expired", "cancelled")
PAGE = 100  # the most jobs that the API lists at once
TRANSFER_TIMEOUT = 300  # seconds of silence; the gateway stores a whole upload before it answers
AWAY_STATUSES = (502, 503, 504)  # from a gateway that is starting, or from a proxy before one that is gone
MAX_RETRY_SECONDS = 3


def is_away(error: BaseException) -> bool:
    return isinstance(error, Unreachable) or (isinstance(error, Refused) and error.status in AWAY_STATUSES)


def metadata(job: Json) -> Json:
    return job.get("metadata") or {}


class Jobs:
    def __init__(self, gateway: Admin) -> None:
        self._gateway = gateway

    def get(self, job_id: str) -> Json:
        job: Json = self._gateway.get(_path("batches", job_id))
        return job

    def newest_first(self) -> Iterator[Json]:
        query: Json = {"limit": PAGE}
        while True:
            page = self._gateway.get(f"/v1/batches?{urlencode(query)}")
            yield from page["data"]
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def create(self, request: Json) -> Json:
        job: Json = self._gateway.post("/v1/batches", request)
        return job

    def cancel(self, job_id: str) -> Json:
        job: Json = self._gateway.post(f"{_path('batches', job_id)}/cancel")
        return job

    def upload(self, name: str, file: IO[bytes]) -> str:
        parts = {"purpose": (None, "batch"), "file": (name, file, "application/jsonl")}
        return str(self._gateway.post_form("/v1/files", parts, TRANSFER_TIMEOUT)["id"])

    def download(self, file_id: str, into: IO[bytes]) -> bool:
        """False if the file has been deleted."""
        try:
            with self._gateway.open("GET", f"{_path('files', file_id)}/content", timeout=TRANSFER_TIMEOUT) as response:
                into.writelines(response.iter_bytes())
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return False
        return True

    def discard(self, file_id: str) -> None:
        """Delete an upload that is of no use. If that fails, it expires, and the first trouble matters more."""
        with suppress(click.ClickException), self._gateway.open("DELETE", _path("files", file_id)):
            pass


class Patience:
    """Repeats a call until the gateway is back. An address that has never answered is more likely a mistake."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._has_answered = False

    def __call__(self, call: Callable[[], T]) -> T:
        wait = wait_exponential(multiplier=0.25, max=MAX_RETRY_SECONDS)
        result = Retrying(retry=retry_if_exception(self._may_pass), wait=wait, before_sleep=self._tell)(call)
        self._has_answered = True
        return result

    def _may_pass(self, error: BaseException) -> bool:
        self._has_answered |= isinstance(error, Refused)
        return self._has_answered and is_away(error)

    def _tell(self, state: RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            error = state.outcome.exception()
            why = f"HTTP {error.status}: {error.message}" if isinstance(error, Refused) else "It does not answer."
            self._say(f"Waiting for the gateway. {why}")


def _path(collection: str, name: str) -> str:
    return f"/v1/{collection}/{quote(printable(name), safe='')}"
