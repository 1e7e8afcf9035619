"""Who may call what. Every route passes the gate before its query or body is read."""

from collections.abc import Collection

from starlette.requests import Request

from batchfeed.errors import PermissionDenied, Unauthenticated
from batchfeed.server.origins import OriginGuard
from batchfeed.server.tokens import EVERYTHING, NOTHING, Grant, Tokens

_GRANT = "batchfeed.grant"


class Gate:
    def __init__(self, tokens: Tokens, origins: OriginGuard) -> None:
        self._tokens = tokens
        self._origins = origins

    def admit(self, request: Request, roles: Collection[str]) -> None:
        """Let in a caller who has one of the roles. With no roles, the route tells no secret and is open to all."""
        request.scope[_GRANT] = self._grant(dict(request.scope["headers"]), roles) if roles else NOTHING

    def _grant(self, headers: dict[bytes, bytes], roles: Collection[str]) -> Grant:
        if not self._tokens:
            self._origins.check(headers)
            return EVERYTHING
        # A foreign page has no token, and a browser adds none by itself, so any origin and host name will do here.
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not (token := token.strip()):
            raise Unauthenticated(
                "this server needs a token: set BATCHFEED_TOKEN, or send the header `Authorization: Bearer TOKEN`"
            )
        if (grant := self._tokens.grant_of(token)) is None:
            raise Unauthenticated("the token is not one of this server's")
        if not grant.has_any(roles):
            given = ", ".join(sorted(grant.roles))
            raise PermissionDenied(f"this call needs the role {' or '.join(roles)}, and the token has only {given}")
        return grant


def may_see(request: Request, container: str) -> bool:
    grant: Grant = request.scope[_GRANT]
    return grant.covers(container)


def require(request: Request, container: str) -> str:
    """The container, if the caller's token is good for it. The refusal is the same whether or not it exists."""
    if not may_see(request, container):
        allowed = ", ".join(map(repr, sorted(request.scope[_GRANT].containers)))
        raise PermissionDenied(f"the token is not for container {container!r}, only for {allowed}")
    return container
