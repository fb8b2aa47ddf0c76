"""The names of users and tags, as records and usage hold them. They are clients' text."""

from hashlib import sha256

LONGEST_NAME = 128  # characters
DIGEST_LENGTH = 16  # hexadecimal digits
OTHERS = "(others)"  # in usage, the users or tags that a key has named beyond its limit
RESERVED = (OTHERS, "(none)", "(total)")  # the rows of a report that are nobody's


def kept_name(sent: str) -> str | None:
    """The form in which a client's name for a user or a tag is kept. None for a blank one."""
    name = sent.strip()
    return _with_digest(name) if name in RESERVED else shortened(name) or None


def shortened(name: str) -> str:
    """A name that is too long ends in a digest of all of it, so that no two become one."""
    return name if len(name) <= LONGEST_NAME else _with_digest(name)


def _with_digest(name: str) -> str:
    digest = sha256(name.encode()).hexdigest()[:DIGEST_LENGTH]
    return f"{name[: LONGEST_NAME - DIGEST_LENGTH - 1]}~{digest}"
