"""The value types of routes.yaml, each with the message for a value that is wrong."""

import ipaddress
import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

MAX_GPU_INDEX = 1023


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


def base_url(text: str) -> str:
    """A server's address with no trailing slash or /v1."""
    try:
        parts = urlsplit(text.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        if re.fullmatch(r"\d+(\.\d+){3}", parts.hostname or ""):
            ipaddress.ip_address(parts.hostname or "")
        (parts.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid or re.search(r"\s", text.strip()):
        raise ValueError("write an address such as http://localhost:8080")
    if parts.username is not None or parts.query or parts.fragment:
        raise ValueError("write the address with no user, password or query; a secret belongs in `api_key`")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def gpu_range(text: object) -> range:
    match = re.fullmatch(r"(\d{1,6})(?:\s*-\s*(\d{1,6}))?", str(text).strip(), re.ASCII)
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= MAX_GPU_INDEX:
        raise ValueError(f"`{text}` is not a GPU index or range; write one such as 0 or 0-3")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def _expand_gpus(value: Any) -> Any:
    return sorted({index for item in value for index in gpu_range(item)}) if isinstance(value, list) else value


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("remove the control characters from this name")
    return text


def _header_safe(secret: SecretStr) -> SecretStr:
    text = secret.get_secret_value().strip()  # a secret read from a file often ends in a newline
    if not (text.isascii() and text.isprintable()):
        raise ValueError("use printable ASCII only, since it travels in a header")
    return SecretStr(text)


def _compiles(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}; escape special characters with \\") from None
    return text


Pattern = Annotated[str, AfterValidator(_compiles)]
Name = Annotated[str, Field(min_length=1, max_length=256), AfterValidator(_printable)]
Url = Annotated[str, AfterValidator(base_url)]
Secret = Annotated[SecretStr, AfterValidator(_header_safe)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1)]
Gpus = Annotated[list[int], BeforeValidator(_expand_gpus, json_schema_input_type=list[int | str])]
