"""Which lanes of a gateway's status a name on the command line means."""

from typing import Any


def is_named(lane: dict[str, Any], name: str) -> bool:
    """A name can stand for all of a server's models, and for all of an entry's pods."""
    without_pod = lane["name"].replace(f"@{lane['pod']}", "", 1) if lane["pod"] else lane["name"]
    return any(f"{each}/".startswith(f"{name}/") for each in (lane["name"], without_pod))
