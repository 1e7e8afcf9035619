"""The status page and Swagger UI. Their files hold no data, so anyone may have them."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Depends, Response
from fastapi.responses import RedirectResponse

from batchfeed.errors import NotFound
from batchfeed.schema.base import Name, brief
from batchfeed.server.auth.access import public
from batchfeed.server.route import Route

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types "
)
_HEADERS = {"x-content-type-options": "nosniff", "referrer-policy": "no-referrer", "cache-control": "no-cache"}

router = APIRouter(dependencies=[Depends(public)], include_in_schema=False, route_class=Route)


@cache
def _files() -> dict[str, bytes]:
    found = [*(files(__package__) / "static").iterdir(), *files("fastapi_swagger.resources").iterdir()]
    return {file.name: file.read_bytes() for file in found if file.name.rpartition(".")[2] in _MEDIA_TYPES}


def _file(name: str, trusted_types: str = "'none'") -> Response:
    """With no trusted types, a page can never turn a string into markup or a script."""
    if name not in _files():
        raise NotFound(f"the pages have no file {brief(name)}")
    headers = _HEADERS | {"content-security-policy": _POLICY + trusted_types}
    return Response(_files()[name], headers=headers, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


@router.get("/")
async def status_page() -> Response:
    return _file("status.html")


@router.get("/docs")
async def docs_page() -> Response:
    return _file("docs.html", trusted_types="default dompurify")  # Swagger UI turns Markdown into markup.


@router.get("/docs/")
async def docs_page_with_a_slash() -> Response:
    return RedirectResponse("../docs")  # Relative, so that it holds under a proxy's prefix.


@router.get("/static/{file}")
async def static_file(file: Name) -> Response:
    return _file(file)
