"""Files and jobs as OpenAI's API has them."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from gateway.config.units import SECONDS
from gateway.domain import invalid
from gateway.jobs.nouns import ENDPOINTS, File, Job, Page, Status

Json = dict[str, Any]
Label = Annotated[str, Meta(max_length=64)]
Labels = Annotated[dict[Label, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]

LONGEST_SECONDS = 3650 * 86400
ENDINGS = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)


class ExpiresAfter(Struct):
    seconds: Annotated[int, Meta(ge=1, le=LONGEST_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class NewJob(Struct):
    """The body of POST /v1/batches."""

    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(max_length=64)] = "24h"
    metadata: Labels | None = None
    output_expires_after: ExpiresAfter | None = None

    def check_endpoint(self) -> None:
        if self.endpoint not in ENDPOINTS:
            raise invalid(f"`endpoint` must be one of {', '.join(ENDPOINTS)}.", "endpoint")

    @property
    def window_seconds(self) -> float:
        try:
            seconds = SECONDS.read(self.completion_window)
        except ValueError:
            seconds = None
        if not (isinstance(seconds, float) and 0 < seconds <= LONGEST_SECONDS):
            raise invalid("`completion_window` must be a duration, such as 24h or 3d.", "completion_window")
        return seconds


def file_object(file: File) -> Json:
    shown = {"id": file.id, "object": "file", "bytes": file.bytes, "filename": file.filename, "purpose": file.purpose}
    return shown | {"created_at": int(file.created_at), "expires_at": _whole(file.expires_at), "status": "processed"}


def batch_object(job: Job, ends_at: float | None, waiting_for: str | None) -> Json:
    ended = {f"{status}_at": _whole(job.ended_at) if job.status is status else None for status in ENDINGS}
    return {
        "id": job.id,
        "object": "batch",
        "endpoint": job.endpoint,
        "model": job.models[0] if len(job.models) == 1 else None,
        "status": job.status,
        "errors": {"object": "list", "data": job.problems} if job.problems else None,
        "input_file_id": job.input_file,
        "output_file_id": job.output_file,
        "error_file_id": job.error_file,
        "completion_window": job.completion_window,
        "created_at": int(job.created_at),
        "in_progress_at": _whole(job.started_at),
        "expires_at": int(job.expires_at),
        "finalizing_at": ended["completed_at"],
        "cancelling_at": ended["cancelled_at"],
        **ended,
        "estimated_completion_at": _whole(ends_at),
        "waiting_for": waiting_for,
        "request_counts": {"total": job.total, "completed": job.completed, "failed": job.failed},
        "usage": {
            "input_tokens": job.input_tokens,
            "input_tokens_details": {"cached_tokens": job.cached_tokens},
            "output_tokens": job.output_tokens,
            "output_tokens_details": {"reasoning_tokens": job.reasoning_tokens},
            "total_tokens": job.input_tokens + job.output_tokens,
        },
        "metadata": job.labels,
    }


def list_object(objects: Sequence[Json], page: Page) -> Json:
    """`objects` has one more than the page if there are more."""
    data = objects[: page.limit]
    ids = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {"first_id": None, "last_id": None}
    return {"object": "list", "data": data, **ids, "has_more": len(objects) > page.limit}


def _whole(time: float | None) -> int | None:
    return None if time is None else int(time)
