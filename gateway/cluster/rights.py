"""Tells a right that Redis's ACL withholds from other trouble, since waiting does not cure it."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from redis.exceptions import ResponseError

log = logging.getLogger("pacelane")

ADVICE = "docs/replicas.md lists the rights that it needs, and Redis's ACL LOG names what was refused"
# Inside a script or a transaction the error has no code of its own, and its words differ between versions.
# Of a refused MULTI, the client passes on only what follows from it.
_REFUSAL = re.compile("[Nn]o permissions to|ACL failure in script|user executing the script can't|EXEC without MULTI")


def is_refusal(error: BaseException) -> bool:
    return isinstance(error, ResponseError) and bool(_REFUSAL.search(str(error)))


class RightsWarning:
    """Logs the first refusal of one kind of work, which may be retried several times a second."""

    def __init__(self, work: str) -> None:
        self._work = work
        self._given = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except ResponseError as error:
            if is_refusal(error) and not self._given:
                self._given = True
                log.warning("the Redis user lacks a right to %s (%s); %s", self._work, error, ADVICE)
            raise
