"""Turns a file, or --lane flags, into a Config, or into a list of every mistake in it."""

import logging
import os
import re
import ssl
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path as FilePath
from typing import Any, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from gateway.config import cut_short
from gateway.config.addresses import base_url
from gateway.config.document import Document, Unreadable
from gateway.config.mistakes import ConfigError, Mistake, Path, suggest
from gateway.config.models import Config, Key
from gateway.config.references import check_references

log = logging.getLogger("pacelane")

KEY_VARIABLE = "PACELANE_API_KEY"

FIXES = {
    "missing": "this key is required; add it",
    "list_type": "write a list, such as [a, b]",
    "dict_type": "write a mapping of `key: value` pairs",
    "model_type": "write a mapping of `key: value` pairs",
    "string_type": "write a single value, not a list or a mapping",
    "too_short": "this is empty; add at least one entry",
    "int_parsing": "write a whole number, with no unit or separator",
    "int_type": "write a whole number",
    "float_parsing": "write a number with no unit, such as 30 or 0.5",
    "float_type": "write a number",
    "string_pattern_mismatch": "use letters, digits, - and _, starting with a letter",
    "bool_parsing": "write true or false",
}


def read_file(path: FilePath) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        fix = "give --config FILE or --lane URL" if isinstance(error, FileNotFoundError) else "check the path"
        raise ConfigError(str(path), [Mistake((), f"cannot be read: {error.strerror}; {fix}")]) from None


def load(path: FilePath, *, offline: bool = False) -> Config:
    return parse(read_file(path), path, os.environ, offline=offline)


def parse(
    raw: bytes,
    path: FilePath,
    environment: Mapping[str, str],
    *,
    offline: bool = False,
    replaces: Config | None = None,
    is_being_written: bool = False,
) -> Config:
    """`replaces` is the config in force, at a reload."""
    try:
        document = Document(raw, environment, offline)
    except Unreadable as error:
        raise ConfigError(str(path), [error.mistake]) from None
    for warning in document.warnings:
        log.warning("%s", warning.describe(str(path)))
    mistakes = list(document.mistakes)
    mistakes += _misspelt(document.blank)
    if isinstance(document.data, dict):
        mistakes += _emptied_sections(document)
        mistakes += check_references(document.data)
        mistakes += _resolve_ca_files(document.data, path.parent, offline)
    try:
        config = Config.model_validate(document.data)
    except ValidationError as error:
        causes = {mistake.path for mistake in document.mistakes}  # the models would only report their effects
        mistakes += (each for each in map(_explain, error.errors(include_url=False)) if each.path not in causes)
    if replaces and not mistakes:
        mistakes += cut_short.widened(document, config, replaces, is_being_written)
    if mistakes:
        raise ConfigError(str(path), [m._replace(line=m.line or document.line_of(m.path)) for m in mistakes])
    return config


def from_urls(urls: Sequence[str]) -> Config:
    lanes = {}
    for url in urls:
        try:
            address = urlsplit(base_url(url))
        except ValueError as error:
            raise ConfigError("--lane", [Mistake((), str(error))]) from None
        lanes[address.netloc + address.path] = {"url": url}
    return Config.model_validate({"lanes": lanes})


def with_admin_key(config: Config, secret: str) -> Config:
    """Gives the config of --lane flags its one key, from KEY_VARIABLE."""
    try:
        key = Key.model_validate({"key": secret, "admin": True})
    except ValidationError as error:
        mistakes = [_explain(each)._replace(path=()) for each in error.errors(include_url=False)]
        raise ConfigError(KEY_VARIABLE, mistakes) from None
    return config.model_copy(update={"keys": {"default": key}})


def _resolve_ca_files(data: dict[str, Any], folder: FilePath, offline: bool) -> Iterator[Mistake]:
    lanes = data.get("lanes")
    sections: dict[Path, Any] = {("lanes", name): lanes[name] for name in lanes} if isinstance(lanes, dict) else {}
    sections["alerts",] = data.get("alerts")
    for path, section in sections.items():
        if isinstance(section, dict) and isinstance(section.get("ca_file"), str) and not offline:
            section["ca_file"] = str(folder / os.path.expanduser(section["ca_file"]))
            try:
                ssl.create_default_context(cafile=section["ca_file"])
            except OSError as error:
                yield Mistake((*path, "ca_file"), f"{error.strerror}; give the path of a PEM certificate")


def _emptied_sections(document: Document) -> Iterator[Mistake]:
    """Taking away the last entry of these would grant more, not less."""
    if document.has_commented_entries("keys"):
        yield cut_short.NO_KEYS
    if document.data.get("keys") and document.has_commented_entries("routes"):
        cause = "every route is commented out, which would offer the keys every model"
        yield Mistake(("routes",), f"{cause}; add one, or write `routes: {{}}` if you mean that")


def _misspelt(blank: list[Path]) -> Iterator[Mistake]:
    for path in blank:
        with suppress(LookupError, AttributeError):  # its parent holds names, or is a mistake itself
            valid = _valid_keys(path[:-1])
            if re.match(r"[0-9][0-9-]*$|[0-9]{3}\b", str(path[-1])):
                fix = "write a list as [0, 1], and a number with no comma"
                yield Mistake(path[:-1], f"inside {{ }} a comma ends the value; {fix}")
            elif path[-1] not in valid:
                yield Mistake(path, f"unknown key; {suggest(str(path[-1]), valid)}")


def _explain(error: ErrorDetails) -> Mistake:
    """Never repeats the value, which may be a secret."""
    path = tuple(part for part in error["loc"] if part != "[key]")
    if error["type"] == "extra_forbidden":
        return Mistake(path, f"unknown key; {suggest(str(path[-1]), _valid_keys(path[:-1]))}")
    message = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
    return Mistake(path, FIXES.get(error["type"], message))


def _valid_keys(path: Path) -> list[str]:
    annotation: Any = Config
    for part in path:
        annotation = _unwrap(annotation)
        is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
        annotation = annotation.model_fields[part].annotation if is_model else get_args(annotation)[-1]
    return list(_unwrap(annotation).model_fields)


def _unwrap(annotation: Any) -> Any:
    """Strips `Annotated` and `| None`."""
    while get_origin(annotation) not in (None, dict, list):
        annotation = get_args(annotation)[0]
    return annotation
