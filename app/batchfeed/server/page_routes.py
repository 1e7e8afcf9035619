"""The status page and the API's page. Their files hold no data, so anyone may have them."""

from functools import cache
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from batchfeed.errors import NotFound
from batchfeed.schema.base import brief
from batchfeed.server.queries import Query
from batchfeed.server.routing import Routes

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    # With no policy to make them, a string can never be turned into markup or a script.
    "require-trusted-types-for 'script'; trusted-types 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}

routes = Routes("pages")


@cache
def _files() -> dict[str, bytes]:
    folder = files("batchfeed.server") / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name.rpartition(".")[2] in _MEDIA_TYPES}


def _file(name: str) -> Response:
    if name not in _files():
        raise NotFound(f"the pages have no file {brief(name)}")
    return Response(_files()[name], headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


@routes.add("GET", "/", {200: []}, role="public")
async def status_page(request: Request, query: Query) -> Response:
    """Give the status page"""
    return _file("status.html")


@routes.add("GET", "/docs", {200: []}, role="public")
async def docs_page(request: Request, query: Query) -> Response:
    """Give a page that describes the routes, and can call them"""
    return _file("docs.html")


@routes.add("GET", "/static/{file}", {200: []}, role="public")
async def static_file(request: Request, query: Query) -> Response:
    """Give a script or style sheet of the pages"""
    return _file(request.path_params["file"])
