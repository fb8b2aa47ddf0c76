"""Refuses a reload that would widen access by what it leaves out, since a half-written file can be valid YAML."""

from collections.abc import Iterator

from gateway.config.document import RESTRICTIONS, Document
from gateway.config.mistakes import Mistake, Path
from gateway.config.models import Config, Key, Terms

CUT = "as if the file had been cut short"
FIX = "if you mean that, end the file with the line `...`"
NO_KEYS = Mistake(
    ("keys",),
    "every key is commented out or gone, which would let anyone in as an admin; "
    "add one, or write `keys: {}` if you mean that, which beyond loopback also takes --allow-anonymous",
)
STILL_WRITTEN = Mistake((), "a program is still writing this file; it is taken once that program closes it")
ROUTE_LIMITS = ("priority", "max_tokens", "overrides")


def widened(document: Document, new: Config, old: Config, is_being_written: bool) -> Iterator[Mistake]:
    """What `new`, which was read from `document`, would grant beyond `old` if the rest of it were still to come."""
    if not old.keys:
        return
    if is_being_written and document.open_end() is not None:  # a new last key looks whole without its limits
        yield STILL_WRITTEN
    elif "keys" not in document.data:
        yield NO_KEYS
    elif new.keys and (end := document.open_end()) is not None:
        if old.routes and "routes" not in document.data:
            cause = f"every route is gone, {CUT}, which would offer the keys every model"
            yield Mistake(("routes",), f"{cause}; write `routes: {{}}` if you mean that")
        yield from _in_last_entry(document, end, new, old)


def _in_last_entry(document: Document, end: Path, new: Config, old: Config) -> Iterator[Mistake]:
    before: Key | Terms | None
    after: Key | Terms
    match end:
        case ("keys", str(name)) if name in new.keys:
            path, after = end, new.keys[name]
            renamed = (key for key in old.keys.values() if set(key.digests) & set(new.keys[name].digests))
            before = old.keys.get(name) or next(renamed, None)
        case ("routes", str(name)) if name in new.routes:
            path, after, before = end, new.routes[name], old.routes.get(name)
        case ("other_models", *_) if new.other_models:
            path, after, before = end[:1], new.other_models, old.other_models
        case _:
            return
    # A written `null` plainly says "no limit", and a key's restriction with no value at all is refused elsewhere.
    written = {each[-1] for each in document.blank if each[:-1] == path and isinstance(after, Key)}
    if before and (lost := [limit for limit in _lost(before, after) if limit not in written]):
        yield Mistake(path, f"the file ends here without the `{'`, `'.join(lost)}` that this had, {CUT}; {FIX}")
    elif after != before and not document.ends_with_line_break:  # half of a secret, or of a route's name, is valid too
        yield Mistake(path, f"the last line has no line break, {CUT}; add one")


def _lost(before: Key | Terms, after: Key | Terms) -> list[str]:
    """The limits that `before` has and `after` leaves out."""
    had, has = (each.model_dump(exclude_unset=True) for each in (before, after))
    limits = RESTRICTIONS if isinstance(after, Key) else ROUTE_LIMITS
    lost = [limit for limit in limits if had.get(limit) is not None and limit not in has]
    if "overrides" in has:
        lost += (f"overrides.{name}" for name in had.get("overrides", ()) if name not in has["overrides"])
    return lost
