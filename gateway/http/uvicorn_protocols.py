"""Makes uvicorn's HTTP protocols, which turn a connection's bytes into ASGI calls and back."""

import asyncio
from typing import Any, Literal

import uvicorn
from uvicorn.server import ServerState

from gateway.http.asgi import App
from gateway.http.connection import ProtocolFactory

NEVER_SECONDS = 10**9  # `ClientConnection` closes idle connections itself


def protocol_factory(app: App) -> ProtocolFactory:
    # httptools is the faster, but on it uvicorn chunks a stream even for HTTP/1.0.
    usual, for_http_1_0 = _config(app, "httptools"), _config(app, "h11")
    server_state = ServerState()

    def new_protocol(http_version: str, state: dict[str, Any]) -> asyncio.Protocol:
        config = for_http_1_0 if http_version == "1.0" else usual
        # These are the arguments that uvicorn gives any class that is named in its `http` setting.
        return config.http_protocol_class(config=config, server_state=server_state, app_state=state)  # type: ignore[call-arg]

    return new_protocol


def _config(app: App, http: Literal["httptools", "h11"]) -> uvicorn.Config:
    config = uvicorn.Config(
        app, http=http, ws="none", lifespan="off", interface="asgi3", log_config=None, access_log=False,
        log_level="warning", proxy_headers=False, timeout_keep_alive=NEVER_SECONDS,
    )  # fmt: skip
    config.load()
    return config
