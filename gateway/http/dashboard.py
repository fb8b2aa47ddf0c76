"""The dashboard's files. They hold no data, so they need no key."""

from pathlib import Path
from typing import Any

from litestar import Response, Router, get
from litestar.exceptions import NotFoundException
from litestar.response import File, Redirect
from litestar.static_files import create_static_files_router

from gateway.http.asgi import Receive, Send, path_as_sent
from gateway.http.guards import AnyRequest

FILES = Path(__file__).with_name("ui")
PAGE_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),
]


@get("/")
async def home(request: AnyRequest) -> Response[Any]:
    """A browser gets the dashboard. Ollama's clients test their connection here, and look for Ollama's words."""
    headers = {"vary": "accept"}
    if "text/html" in request.headers.get("accept", "").lower():
        return Redirect("ui", headers=headers)
    return Response("Ollama is running", media_type="text/plain", headers=headers)


@get("/ui")
async def index(request: AnyRequest) -> Response[Any]:
    """The page's links are relative, so that it works under a proxy's prefix. They would break under /ui/."""
    if path_as_sent(request.scope).endswith("/"):
        return Redirect("../ui")
    return File(FILES / "index.html", media_type="text/html", content_disposition_type="inline", filename="index.html")


def _as_pages(app: Any) -> Any:
    """Middleware, since litestar's static files take no `response_headers`."""

    async def serve(scope: Any, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *PAGE_HEADERS]
            await send(message)

        await app(scope, receive, send_with_headers)

    return serve


async def _only_own_files(request: AnyRequest) -> None:
    """litestar answers 500 to a name that the file system refuses, such as one that is too long."""
    if request.path_params["file_path"].lstrip("/") not in {file.name for file in FILES.iterdir()}:
        raise NotFoundException


_files = create_static_files_router("/ui", directories=[FILES], before_request=_only_own_files)
ROUTES = (home, Router("/", route_handlers=[index, _files], middleware=[_as_pages]))
