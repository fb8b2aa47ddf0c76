"""Who may call: API keys, and the checks that keep a web page from driving a gateway that has none."""

import hashlib
import hmac
import time
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from gateway.config.addresses import is_loopback
from gateway.config.expiry import in_words
from gateway.config.models import Config, Key
from gateway.domain import Refusal


class Access:
    def __init__(self, config: Config, on_loopback: bool) -> None:
        self._keys = [(digest, name, key) for name, key in config.keys.items() for digest in key.digests]
        self.origins = frozenset(origin.lower().rstrip("/") for origin in config.access.origins)
        self._host_names = {name.lower() for name in config.access.host_names}
        self._checks_host = on_loopback and not config.keys

    def authenticate(self, headers: Mapping[str, str]) -> tuple[str, Key | None]:
        """The key's name and settings. Raises a Refusal for a caller who may not be here."""
        if not self._keys:
            self._check_browser(headers)
            return "", None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        secrets = [text.strip() for text in (scheme.lower() == "bearer" and token, headers.get("x-api-key")) if text]
        problem = "The API key is not known." if secrets else "Send an API key, as a bearer token or in x-api-key."
        for secret in secrets:
            digest = hashlib.sha256(secret.encode("latin-1")).digest()
            if found := [(name, key) for known, name, key in self._keys if hmac.compare_digest(digest, known)]:
                name, key = found[0]
                if not (key.expires and key.has_expired(time.time())):
                    return name, key
                problem = f"The API key `{name}` has expired, at {in_words(key.expires)}."
        raise Refusal(401, "invalid_api_key", problem)

    def authenticate_admin(self, headers: Mapping[str, str]) -> None:
        name, key = self.authenticate(headers)
        if key and not key.admin:
            raise Refusal(403, "route_forbidden", f"The key `{name}` is not an admin key.")

    def is_admin(self, headers: Mapping[str, str]) -> bool:
        try:
            self.authenticate_admin(headers)
        except Refusal:
            return False
        return True

    def check_open_page(self, headers: Mapping[str, str]) -> None:
        """For what needs no key."""
        if not self._keys:
            self._check_browser(headers)

    def _lists_origin(self, origin: str) -> bool:
        return "*" in self.origins or origin.lower() in self.origins

    def _check_browser(self, headers: Mapping[str, str]) -> None:
        host = headers.get("host", "localhost").lower()
        # A page can point its own name at 127.0.0.1, and is then of the same origin.
        if self._checks_host and not _is_local(host) and _host_name(host) not in self._host_names:
            message = (
                "A gateway with no keys answers only to localhost. Add `keys`, or this name to `access.host_names`."
            )
            raise Refusal(403, "origin_forbidden", message)
        origin = headers.get("origin")
        if origin is not None and origin.lower().partition("://")[2] != host and not self._lists_origin(origin):
            raise Refusal(403, "origin_forbidden", "This web page may not call the gateway. See `access.origins`.")


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


@lru_cache(maxsize=16)
def _is_local(host: str) -> bool:
    return is_loopback(_host_name(host))
