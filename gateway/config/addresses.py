"""Servers' addresses as people type them. It has no heavy import, so that commands start quickly."""

import ipaddress
import re
from urllib.parse import urlsplit

# What may follow a server's address in a URL copied from a client or a curl command. A bare /embeddings, /rerank or
# /models is not here, since a reverse proxy may well serve an engine under that name.
ENDPOINT = re.compile(
    r"""(
        /v1 (/(chat(/completions)?|completions|embeddings|responses|messages(/count_tokens)?|models|rerank(ing)?
              |score|health|audio/(transcriptions|translations|speech)))?
      | /v2/rerank
      | /api/(chat|generate|embed|embeddings|tags|show|ps|version)
      | /(chat/completions|completions?|infill|tokenize|health|props|slots|metrics)
    )$""",
    re.VERBOSE,
)
OLLAMA_PORT = 11434


def is_loopback(host: str) -> bool:
    host = host.lower().rstrip(".")
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", "ip6-localhost") or host.endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def host_of(url: str) -> str:
    host = urlsplit(url).hostname or ""
    return "localhost" if is_loopback(host) or host in ("0.0.0.0", "::") else host


def port_of(url: str) -> int:
    parts = urlsplit(url)
    return parts.port or (443 if parts.scheme == "https" else 80)


def is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if re.fullmatch(r"\d+(\.\d+){3}", parts.hostname or ""):
            ipaddress.ip_address(parts.hostname or "")
        (parts.hostname or "").encode("idna")
    except ValueError:
        return False
    return bool(valid) and not re.search(r"\s", text)


def base_url(text: str) -> str:
    """A server's address with no trailing slash, /v1 or endpoint."""
    if not is_web_address(text.strip()):
        raise ValueError("write an address such as http://localhost:8080")
    parts = urlsplit(text.strip())
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("write the address with no user, password or query; a secret belongs in `api_key`")
    path = parts.path.rstrip("/")
    if path == "/api" and parts.port == OLLAMA_PORT:  # the base URL in Ollama's manual; elsewhere, a proxy's prefix
        path = ""
    return f"{parts.scheme}://{parts.netloc}{ENDPOINT.sub('', path)}"
