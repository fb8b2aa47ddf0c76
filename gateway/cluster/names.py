"""The names of one fleet's keys and channels in Redis."""

import re
from enum import IntEnum

LAYOUT_VERSION = 1
DEFAULT_PREFIX = "pacelane"
# No brace, which would end the hash tag, and nothing that a pattern in an ACL or in SCAN treats as special.
_PREFIX = re.compile(r"[A-Za-z0-9_.:-]{1,64}")


class Kept(IntEnum):
    """What replicas leave for each other to fetch."""

    RECORDS = 0
    PROFILES = 1


class Names:
    def __init__(self, prefix: str = DEFAULT_PREFIX) -> None:
        """Raises ValueError for a bad prefix."""
        if not _PREFIX.fullmatch(prefix):
            raise ValueError(f"{prefix!r} must be 1 to 64 ASCII letters, digits, or any of _ . : -")
        self.start = f"{{{prefix}:v{LAYOUT_VERSION}}}:"  # of every name; the braces keep all keys in one cluster slot
        # The scripts take their keys in these orders.
        self.ledger_keys = [self.start + name for name in ("meta", "state", "log", "alive", "scopes")]
        self.ledger_keys += [self.kept(kind) + part for kind in Kept for part in ("", ":order")]
        self.usage_keys = [f"{self.start}usage:{name}" for name in ("meta", "entries", "changes", "hours")]
        self.alerts_key = f"{self.start}alerts"

    def kept(self, kind: Kept) -> str:
        return self.start + kind.name.lower()

    def answers(self, question_name: str) -> str:
        return f"{self.start}answers:{question_name}"

    def changes_channel(self, database: int) -> str:
        """Channels span databases, so their names hold the database's number."""
        return f"{self.start}{database}"

    def questions_channel(self, database: int) -> str:
        return f"{self.start}{database}:questions"


DEFAULT_NAMES = Names()
