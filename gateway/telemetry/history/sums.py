"""The SQL that answers a question about usage. Only this module's own words go into it: names are parameters."""

import math

from gateway.telemetry.history.query import SUBJECTS, UsageQuery
from gateway.telemetry.history.usage import NAMES, TOTALS, hour_of
from gateway.telemetry.names import shortened

LABELS = {subject: f"nullif({subject}, '')" for subject in SUBJECTS} | {
    "month": "strftime('%Y-%m', hour, 'unixepoch')",
    "day": "date(hour, 'unixepoch')",
    "hour": "strftime('%Y-%m-%dT%H:00Z', hour, 'unixepoch')",
}


def summing(query: UsageQuery) -> tuple[str, dict[str, object]]:
    """A statement and its parameters. Its columns are those of `query.by`, and then `TOTALS`."""
    condition, values = _condition(query)
    columns = list(dict.fromkeys(each if each in SUBJECTS else "hour" for each in query.by))
    if list(query.by) == ["key"]:  # the table is in this order, which leaves far fewer rows to sort
        columns = ["hour", "key"]

    def part(table: str, named: bool, sign: str = "") -> str:
        labels = ", ".join(each if named or each not in NAMES else f"'' AS {each}" for each in columns)
        sums = ", ".join(f"{sign}sum({name}) AS {name}" for name in TOTALS)
        groups = ", ".join(each for each in columns if named or each not in NAMES)
        return f"SELECT {labels}, {sums} FROM {table} WHERE {condition} GROUP BY {groups or 'NULL'}"

    if query.only.keys() & NAMES:
        parts = [part("named_usage", named=True)]
    elif set(columns).isdisjoint(NAMES):
        parts = [part("usage", named=False)]
    else:  # what had no user and no tag is all, less what is named
        parts = [part("named_usage", named=True), part("usage", named=False), part("named_usage", False, sign="-")]
    labels = ", ".join(LABELS[each] for each in query.by)
    sums = ", ".join(f"max(sum({name}), 0)" for name in TOTALS)  # a difference of seconds may be a hair under 0
    statement = f"""
        SELECT {labels}, {sums} FROM ({" UNION ALL ".join(parts)})
        GROUP BY {labels} HAVING sum(requests) > 0 ORDER BY {labels}
    """
    return statement, values


def _condition(query: UsageQuery) -> tuple[str, dict[str, object]]:
    conditions = ["hour >= :since AND hour < :until"]
    values: dict[str, object] = {"since": hour_of(query.since or 0)}
    values["until"] = math.inf if query.until is None else query.until
    for subject in SUBJECTS:
        if names := query.only.get(subject):
            wanted = {f"{subject}{n}": shortened(name) if subject in NAMES else name for n, name in enumerate(names)}
            conditions.append(f"{subject} IN ({', '.join(f':{each}' for each in wanted)})")
            values |= wanted
    return " AND ".join(conditions), values
