"""Finds and opens the files at URLs: any for a user's own command, and on a server those below its roots."""

import glob
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO, cast

from batchfeed.errors import InvalidArgument, NotFound, PermissionDenied
from batchfeed.extras import need
from batchfeed.ingest.patterns import saved_dataset
from batchfeed.ingest.urls.errors import translated
from batchfeed.ingest.urls.names import LIBRARIES, is_web, lies_below, scheme_of, shown
from batchfeed.ingest.urls.remote_file import RemoteFile

_SILENT_SECONDS = 60


class Urls:
    """Credentials and endpoints come from each library's own settings. Without `roots`, every URL is allowed."""

    def __init__(self, roots: Sequence[str] | None = None) -> None:
        self._roots = roots
        self._web: Any = None

    def find(self, pattern: str) -> list[str]:
        """A web server has no listing, so its URLs are taken as they are."""
        system = self._system(pattern)
        if is_web(pattern) and not pattern.endswith("/"):
            return [pattern]
        if glob.has_magic(pattern) and not is_web(pattern):
            with suppress(NotFound), translated(shown(pattern)):
                system.invalidate_cache()
                found = system.glob(pattern, detail=True)
                if paths := sorted(path for path, info in found.items() if info["type"] == "file"):
                    return [f"{scheme_of(pattern)}://{path}" for path in paths]
            raise NotFound(f"no file matches {shown(pattern)!r}")
        if not pattern.endswith("/"):
            with suppress(NotFound), self.open(pattern):
                return [pattern]
        if shards := saved_dataset(pattern, self.open):
            return shards
        raise NotFound(f"there is no file or saved dataset {shown(pattern)!r}")

    def open(self, url: str) -> BinaryIO:
        return cast(BinaryIO, RemoteFile(self._system(url), url, shown(url)))

    def _check(self, url: str) -> None:
        if self._roots is not None and not lies_below(url, self._roots):
            raise PermissionDenied(f"{shown(url)!r} is not a plain URL below one of the server's --data-root")

    def _system(self, url: str) -> Any:
        """The scheme alone picks it, which keeps fsspec's other protocols and its chains (`zip::`) out of reach."""
        self._check(url)
        if (scheme := scheme_of(url)) not in LIBRARIES:
            raise InvalidArgument(f"{shown(url)!r} is not read: a URL starts with one of {', '.join(LIBRARIES)}")
        fsspec, library = (need(each, "urls", f"reading {scheme}://") for each in ("fsspec", LIBRARIES[scheme]))
        with translated(shown(url)):
            if not is_web(url):
                return fsspec.filesystem(scheme)
            if self._web is None:
                # aiohttp's default would end a transfer after five minutes, though it only waits for a full queue.
                timeout = library.ClientTimeout(sock_connect=_SILENT_SECONDS, sock_read=_SILENT_SECONDS)
                client = {"timeout": timeout, "middlewares": (self._check_request,), "trust_env": True}
                headers = {"Accept-Encoding": "identity"}
                self._web = fsspec.filesystem("https", client_kwargs=client, headers=headers, skip_instance_cache=True)
            return self._web

    async def _check_request(self, request: Any, send: Any) -> Any:
        """This sees each step of a redirect. One may add a query, such as a signature."""
        self._check(str(request.url.with_query(None)))
        return await send(request)
