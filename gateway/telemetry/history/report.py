"""The answer to a question about usage, which is the same from a gateway as from its file."""

from typing import Any

from gateway.telemetry.history.database import Database
from gateway.telemetry.history.gaps import caveat
from gateway.telemetry.history.query import UsageQuery


def usage_report(database: Database, query: UsageQuery) -> dict[str, Any]:
    """It does not know of gaps."""
    asked = {"by": ",".join(query.by), "since": query.since, "until": query.until}
    return asked | {"usage": database.usage(query)} | caveat(not database.may_hide(query))
