"""litestar's guards, which say who may reach a route. The rules themselves are in `access.py`."""

from typing import Any, cast

from litestar import Request
from litestar.connection import ASGIConnection
from litestar.datastructures import State
from litestar.handlers import BaseRouteHandler

from gateway.http.gateway import Gateway

AnyConnection = ASGIConnection[Any, Any, Any, State]
AnyRequest = Request[Any, Any, State]


def gateway_of(connection: AnyConnection) -> Gateway:
    return cast(Gateway, connection.app.state.gateway)


async def admin_key(connection: AnyConnection, _: BaseRouteHandler) -> None:
    gateway_of(connection).access.authenticate_admin(connection.headers)


async def any_key(connection: AnyConnection, _: BaseRouteHandler) -> None:
    """Leaves the key's settings in `request.auth`: None on a gateway that has no keys."""
    _name, connection.scope["auth"] = gateway_of(connection).access.authenticate(connection.headers)


async def no_foreign_page(connection: AnyConnection, _: BaseRouteHandler) -> None:
    gateway_of(connection).access.check_open_page(connection.headers)
