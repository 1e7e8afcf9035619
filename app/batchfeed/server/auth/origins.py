"""Keeps web pages away from a server that has no tokens.

A foreign page can make the browser send requests to any address; the `Origin` header then names that page. It can also
point its own DNS name at the server's address, and so pass for the same origin; the `Host` header then has that name.
"""

import ipaddress
import re
import socket
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from batchfeed.errors import InvalidArgument, PermissionDenied
from batchfeed.schema.base import brief

# An attacker cannot register a name below these, or one without a dot.
_PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+))(?::[0-9]{1,5})?")
_OTHER_SITES = (b"cross-site", b"same-site")


def _name_in(authority: str) -> str:
    """The host without its port; empty if it is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]).removesuffix(".") if match else ""


def _is_private(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return bool(name) and ("." not in name or name.endswith(_PRIVATE_SUFFIXES))


class OriginGuard:
    def __init__(self, bound_host: str, allowed_hosts: Iterable[str]) -> None:
        self._allowed = set()
        for given in ",".join(allowed_hosts).replace(",", " ").split():
            if not (name := _name_in(given)):
                raise InvalidArgument(f"--allow-host {brief(given)} is not a host name, such as feed.example.com")
            self._allowed.add(name)
        self._own = {_name_in(bound_host), _name_in(socket.gethostname()), *self._allowed} - {""}
        self._knows_host = lru_cache(256)(self._is_own)

    def check(self, headers: Mapping[bytes, bytes]) -> None:
        host = headers.get(b"host")
        if host is not None and not self._knows_host(host):
            raise PermissionDenied(
                f"this server has no token, so it does not answer as {brief(host.decode('latin-1'))}; "
                "if that name is its own, start it with --allow-host NAME"
            )
        if (origin := headers.get(b"origin")) is not None:
            authority = origin.partition(b"://")[2]
            if authority != host and _name_in(authority.decode("latin-1")) not in self._allowed:
                raise PermissionDenied(
                    f"this server has no token, so it refuses the web page at {brief(origin.decode('latin-1'))}; "
                    "if that is a proxy in front of it, start it with --allow-host NAME"
                )
        # Images and scripts are fetched with no Origin. A link that the user follows is welcome.
        elif headers.get(b"sec-fetch-site") in _OTHER_SITES and headers.get(b"sec-fetch-dest") != b"document":
            raise PermissionDenied("this server has no token, so it refuses requests from other web pages")

    def _is_own(self, host: bytes) -> bool:
        name = _name_in(host.decode("latin-1"))
        return name in self._own or _is_private(name)
