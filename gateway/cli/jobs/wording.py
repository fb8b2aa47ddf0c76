"""How jobs are put in words. Whatever prints these must treat them as text: clients and engines wrote parts."""

import time

from gateway.cli.jobs.api import ENDED, Json, metadata

HEADINGS = ("Id", "Submitted", "Status", "Answered", "Failed", "Lines", "Finishes", "File", "Tag", "Note")
NUMBERS = ("Answered", "Failed", "Lines")


def count(number: int, noun: str = "line") -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def clock(moment: float) -> str:
    """Local time, with the date unless it is today's."""
    local = time.localtime(moment)
    return time.strftime("%H:%M" if local[:3] == time.localtime()[:3] else "%d %b %H:%M", local)


def status(job: Json) -> str:
    return str(job["status"]).replace("in_progress", "running")


def lines_ended(job: Json) -> int:
    return int(job["request_counts"]["completed"] + job["request_counts"]["failed"])


def progress(job: Json) -> str:
    counts, parts = job["request_counts"], [status(job)]
    if counts["total"]:
        parts.append(f"{lines_ended(job):,} of {count(counts['total'])}")
    if counts["failed"]:
        parts.append(f"{counts['failed']:,} failed")
    if finish := _finish(job):
        parts.append(f"finishes at about {finish}")
    return ", ".join(parts)


def savings(job: Json) -> str:
    usage = job.get("usage") or {}
    saved = (usage.get("input_tokens_details") or {}).get("cached_tokens")
    return f" Caches saved reading {saved:,} of {count(usage['input_tokens'], 'prompt token')}." if saved else ""


def mistakes(job: Json) -> list[str]:
    """Why a job has the status `failed`."""
    errors = (job.get("errors") or {}).get("data") or []
    return [(f"Line {error['line']}: " if error.get("line") else "") + error["message"] for error in errors]


def row(job: Json) -> list[str]:
    return [
        job["id"],
        clock(job["created_at"]),
        status(job),
        *(str(job["request_counts"][name]) for name in ("completed", "failed", "total")),
        _finish(job) or "-",
        metadata(job).get("file") or "-",
        metadata(job).get("tag") or "-",
        job.get("waiting_for") or next(iter(mistakes(job)), ""),
    ]


def _finish(job: Json) -> str | None:
    moment = job.get("estimated_completion_at")
    return clock(moment) if moment and job["status"] not in ENDED else None
