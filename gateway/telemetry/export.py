"""What the standard OTEL_* variables ask for. With none set, nothing is exported and no exporter is loaded."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource

log = logging.getLogger("pacelane")


def resource() -> Resource:
    named = os.environ.get("OTEL_SERVICE_NAME") or f"{SERVICE_NAME}=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    return Resource.create({} if named else {SERVICE_NAME: "pacelane"})


def exporters(signal: str) -> set[str]:
    """The kinds of exporter, otlp or console, that are asked for. `signal` is TRACES or METRICS."""
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return set()
    endpoint = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    asked = os.environ.get(f"OTEL_{signal}_EXPORTER") or ("otlp" if endpoint else "")
    kinds = {kind.strip() for kind in asked.split(",")} & {"otlp", "console"}
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal}_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if "otlp" in kinds and protocol not in (None, "", "http/protobuf"):
        log.warning("OTLP is sent as http/protobuf, not %s; use the collector's HTTP port, usually 4318", protocol)
    return kinds


@contextmanager
def sdk_enabled() -> Iterator[None]:
    """OTEL_SDK_DISABLED stops export. It must not empty /metrics too, which would silence every alert."""
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    try:
        yield
    finally:
        if disabled is not None:
            os.environ["OTEL_SDK_DISABLED"] = disabled


def direct_session() -> Any:
    """For an exporter, which would otherwise obey proxy variables."""
    import requests

    session = requests.Session()
    session.trust_env = False
    return session
