"""The alerts: a `text` for Slack, Mattermost and the like, and the same facts as plain fields."""

import html
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

from gateway.alerts.news import Facts
from gateway.alerts.promises import MINUTES
from gateway.config.expiry import in_words
from gateway.jobs.nouns import Ended

Alert = dict[str, Any]

MOST_NAMED, MOST_LISTED = 5, 100  # in an alert's text, and in its fields
LONGEST_QUOTE = 200  # characters


def lanes_down(lanes: Sequence[Facts]) -> Alert:
    def describe(lane: Facts) -> str:
        why = quoted(lane["detail"] or lane["state"])
        again = " again, and counts as back only once it stays up" if lane["relapses"] else ""
        return f"lane {quoted(lane['lane'])} on {quoted(lane['host'])} is down{again} ({why})"

    return _about("lane_down", "lanes", lanes, describe)


def lanes_up(names: Sequence[str]) -> Alert:
    return _about("lane_up", "lanes", _named("lane", names), lambda lane: f"lane {quoted(lane['lane'])} is back")


def lanes_removed(names: Sequence[str]) -> Alert:
    lanes = _named("lane", names)
    return _about("lane_removed", "lanes", lanes, lambda lane: f"lane {quoted(lane['lane'])} was down, and is removed")


def promises_missed(routes: Sequence[Facts]) -> Alert:
    def describe(route: Facts) -> str:
        kinds = {"floor": route["floors_missed"], "start target": route["starts_missed"]}
        missed = " or ".join(kind for kind, count in kinds.items() if count)
        share = f"{route['missed']:,} of {route['requests']:,} requests"
        return f"on route {quoted(route['route'])}, {share} missed their {missed} in the last {MINUTES} minutes"

    return _about("promises_missed", "routes", routes, describe)


def promises_kept(names: Sequence[str]) -> Alert:
    def describe(route: Facts) -> str:
        return f"route {quoted(route['route'])} is no longer missing its promises"

    return _about("promises_kept", "routes", _named("route", names), describe)


def quotas_spent(quotas: Sequence[Facts]) -> Alert:
    def describe(quota: Facts) -> str:
        allowed, renews = f"{quota['tokens']:,} tokens per {quota['per']}", datetime.fromtimestamp(quota["renews"], UTC)
        return f"key {quoted(quota['key'])} has spent its {allowed}, and is refused until {in_words(renews)}"

    return _about("quota_spent", "quotas", quotas, describe)


def jobs_ended(ended: Ended) -> Alert:
    """Without what a client wrote, such as a job's metadata."""

    def describe(job: Facts) -> str:
        whose = f" of key {quoted(job['key'])}" if job["key"] else ""
        lines = f"{job['completed']:,} of {job['total']:,} lines answered"
        return f"job {quoted(job['job'])}{whose} ended as {job['status']}, with {lines}"

    jobs = [
        {"job": job.id, "key": job.key or None, "status": job.status}
        | {"total": job.total, "completed": job.completed, "failed": job.failed}
        for job in ended.some
    ]
    return _about("job_ended", "jobs", jobs, describe, ended.total)


def alerts_lost(count: int, down: Sequence[str]) -> Alert:
    now = f"Down now: {_some([quoted(name) for name in down[:MOST_NAMED]], len(down))}" if down else "No lane is down"
    text = f"{count:,} {'alert' if count == 1 else 'alerts'} could not be delivered. {now}"
    return _alert("alerts_lost", text, count=count, lanes=_named("lane", down[:MOST_LISTED]))


def test() -> Alert:
    return _alert("test", "this is a test, and alerts will arrive here")


def quoted(text: str) -> str:
    """As code, in which a chat makes no mention, link or format. Slack reads & < > even there."""
    plain = "".join(each if each.isprintable() else " " for each in text[:LONGEST_QUOTE]).replace("`", "'")
    return f"`{html.escape(plain, quote=False)}`"


def _named(field: str, names: Sequence[str]) -> list[Facts]:
    return [{field: name} for name in names]


def _about(event: str, field: str, some: Sequence[Facts], describe: Callable[[Facts], str], total: int = 0) -> Alert:
    total = total or len(some)
    text = _some([describe(each) for each in some[:MOST_NAMED]], total)
    return _alert(event, text, count=total, **{field: some[:MOST_LISTED]})


def _some(phrases: list[str], total: int) -> str:
    return "; ".join(phrases) + (f"; and {total - len(phrases):,} more" if total > len(phrases) else "")


def _alert(event: str, text: str, **fields: object) -> Alert:
    """Chats give a meaning to `type`, `channel`, `username` and `priority`, so no field has such a name."""
    return {"text": f"Pacelane: {text}.", "event": event, "id": uuid.uuid4().hex, "time": time.time(), **fields}
