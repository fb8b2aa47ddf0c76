"""Keeps an error that has been handled from holding memory."""

import traceback
from typing import TypeVar

E = TypeVar("E", bound=BaseException)


def without_frames(error: E) -> E:
    """Makes an error that has been handled let go of the functions that it passed through.

    Their variables hold the request's body, and often lead back to the error. Only the collector would free such a
    cycle, and it goes by the number of objects, not their size.
    """
    link: BaseException | None = error
    while link:
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None
        link = link.__context__
    return error
