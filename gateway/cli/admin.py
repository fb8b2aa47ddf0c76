"""How commands reach a running gateway."""

import json
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from typing import Any

import click
import httpx

from gateway.cli.terminal import printable
from gateway.cli.trust import Untrusted, ca_file_option, tls_cause, trusting
from gateway.config.addresses import base_url

KNOWN_FIELDS = ("lane", "lanes", "usage", "requests", "object", "error")  # each answer of the gateway has one
NOT_TLS_REASONS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")  # as OpenSSL's versions take a plain HTTP reply
ADMIN_KEY = "an admin key"


class Unreachable(click.ClickException):
    """No gateway answers at the address."""


class Denied(click.ClickException):
    """The gateway wants a key, and was given none or another."""


class Refused(click.ClickException):
    """The gateway, or a proxy before it, answers with an error. `param` is the field at fault, if it names one."""

    def __init__(self, message: str, status: int, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param


class Admin:
    def __init__(self, url: str, key: str | None, trust: ssl.SSLContext, wanted_key: str = ADMIN_KEY) -> None:
        self.url = url
        self._wanted_key = wanted_key
        self._trust = trust
        self._headers = {"authorization": f"Bearer {key}"} if key else {}

    def without_key(self) -> "Admin":
        return Admin(self.url, None, self._trust)

    def get(self, path: str) -> Any:
        with self.open("GET", path) as response:
            return self._json(response)

    def post(self, path: str, body: object = None, headers: dict[str, str] | None = None) -> Any:
        with self.open("POST", path, body, headers=headers) as response:
            return self._json(response)

    def post_form(self, path: str, parts: Mapping[str, Any], timeout: float) -> Any:
        """`parts` is httpx's `files`, which it sends from disk a piece at a time."""
        with self.open("POST", path, timeout=timeout, parts=parts) as response:
            return self._json(response)

    @contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: object = None,
        timeout: float | None = 10,
        headers: dict[str, str] | None = None,
        parts: Mapping[str, Any] | None = None,
    ) -> Iterator[httpx.Response]:
        headers = self._headers | (headers or {})
        try:
            with httpx.stream(
                method,
                self.url + path,
                json=body,
                files=parts,
                headers=headers,
                timeout=timeout,
                verify=self._trust,
                trust_env=False,
            ) as response:
                if response.status_code != 200:
                    raise self._refusal(response)
                yield response
        except httpx.HTTPError as error:
            raise self._explain(error) from None

    def _refusal(self, response: httpx.Response) -> click.ClickException:
        error = self._json(response).get("error")
        if not isinstance(error, dict):
            error = {"message": f"HTTP {response.status_code}."}
        message = printable(error.get("message"))
        if response.status_code in (401, 403):
            return Denied(f"{message} Give {self._wanted_key} with --key.")
        return Refused(message, response.status_code, error.get("param"))

    def _explain(self, error: httpx.HTTPError) -> click.ClickException:
        """A server that fails at TLS is not Unreachable, which lets a command act as if no gateway ran."""
        cause = tls_cause(error)
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Untrusted(self.url, cause)
        if cause and getattr(cause, "reason", None) in NOT_TLS_REASONS:
            return click.ClickException(f"{self.url} answers, but not with TLS. Try http:// in --url.")
        return Unreachable(f"No gateway answers at {self.url} ({error}). Start one, or give --url.")

    def _json(self, response: httpx.Response) -> Any:
        try:
            value = json.loads(response.read())
        except ValueError:
            value = None
        if not isinstance(value, dict) or value.keys().isdisjoint(KNOWN_FIELDS):
            raise Refused(f"{self.url} answers, but not as Pacelane does. Check --url.", response.status_code)
        return value


def admin_options(function: Callable[..., None], wanted_key: str = ADMIN_KEY) -> Callable[..., None]:
    @click.option("--url", envvar="PACELANE_URL", default="http://127.0.0.1:8400", show_default=True, show_envvar=True,
                  help="The running gateway.")  # fmt: skip
    @click.option("--key", envvar="PACELANE_API_KEY", show_envvar=True,
                  help=f"{wanted_key.capitalize()}, if the gateway has keys.")  # fmt: skip
    @ca_file_option
    @wraps(function)
    def with_admin(url: str, key: str | None, ca_file: str | None, **options: Any) -> None:
        try:
            url = base_url(url)
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--url") from None
        key = key and key.strip()
        if key and not (key.isascii() and key.isprintable()):
            raise click.BadParameter("a key is printable ASCII", param_hint="--key")
        function(admin=Admin(url, key, trusting(ca_file), wanted_key), **options)

    return with_admin
