"""Bearer tokens and what each may do. Only their digests are kept, and no message ever quotes a token file."""

import hashlib
import hmac
import logging
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from batchfeed.errors import InvalidArgument, PermissionDenied
from batchfeed.schema.base import NAME_PATTERN

_log = logging.getLogger("batchfeed")

Role = Literal["produce", "consume", "observe", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
EVERY_CONTAINER = "*"

_FIELDS = {"token", "sha256", "roles", "containers"}
_SHORTEST_SAFE = 16


@dataclass(frozen=True, slots=True)
class Grant:
    roles: frozenset[str]
    containers: frozenset[str]

    def has_any(self, roles: Collection[str]) -> bool:
        return "admin" in self.roles or not self.roles.isdisjoint(roles)

    def covers(self, container: str) -> bool:
        return container in self.containers or EVERY_CONTAINER in self.containers

    def require(self, container: str) -> str:
        """The container, if the token is good for it. The refusal is the same whether or not it exists."""
        if not self.covers(container):
            allowed = ", ".join(map(repr, sorted(self.containers)))
            raise PermissionDenied(
                f"the token is not for container {container!r}, only for {allowed}; name one with container=, or "
                "--container in a command"
            )
        return container


EVERYTHING = Grant(frozenset({"admin"}), frozenset({EVERY_CONTAINER}))


class Tokens:
    """The tokens of a file, or else the one of BATCHFEED_TOKEN, which may do everything."""

    def __init__(self, token: str | None, file: Path | None) -> None:
        self._file = file
        if file is not None:
            self._grants = _read(file)
            if token:
                # The variable is also the clients', so it may hold a token that the file gives fewer rights.
                _log.warning("BATCHFEED_TOKEN is ignored, because there is a token file")
        else:
            self._grants = {_digest_of(token, "BATCHFEED_TOKEN"): EVERYTHING} if token else {}

    def __bool__(self) -> bool:
        return bool(self._grants)

    def grant_of(self, token: bytes) -> Grant | None:
        """Digests of one length are compared, and all of them, so the time taken tells nothing about any token."""
        digest, found = hashlib.sha256(token).digest(), None
        for known, grant in self._grants.items():
            if hmac.compare_digest(known, digest):
                found = grant
        return found

    def reload(self) -> None:
        assert self._file is not None
        try:
            self._grants = _read(self._file)
        except InvalidArgument as error:
            _log.error("%s; the earlier tokens stay in use", error)
        else:
            _log.info("read %d tokens from %r", len(self._grants), str(self._file))


def _read(file: Path) -> dict[bytes, Grant]:
    where = f"the token file {str(file)!r}"
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        # Not even the path is shown: it may be a token that was given in its place.
        raise InvalidArgument(f"the file named by --token-file cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{where} is not UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        position = re.search(r" \(at line \d+, column \d+\)$", str(error))
        raise InvalidArgument(f"{where} is not valid TOML{position[0] if position else ''}") from None
    entries = document.get("tokens")
    if len(document) != 1 or not isinstance(entries, list) or not entries:
        raise InvalidArgument(f"{where} must hold one or more [[tokens]] tables, and nothing else")
    grants: dict[bytes, Grant] = {}
    for number, entry in enumerate(entries, 1):
        digest, grant = _read_entry(entry, f"entry {number} of {where}")
        if digest in grants:
            raise InvalidArgument(f"entry {number} of {where} repeats an earlier token")
        grants[digest] = grant
    return grants


def _read_entry(entry: object, where: str) -> tuple[bytes, Grant]:
    if not isinstance(entry, dict) or entry.keys() - _FIELDS or ("token" in entry) == ("sha256" in entry):
        raise InvalidArgument(f"{where} must have roles, containers, and either token or sha256, and nothing else")
    roles, containers = entry.get("roles"), entry.get("containers")
    if not _all_match(roles, "|".join(ROLES)):
        raise InvalidArgument(f"{where} needs roles: a list of one or more of {', '.join(ROLES)}")
    if not _all_match(containers, rf"\*|{NAME_PATTERN}"):
        raise InvalidArgument(f'{where} needs containers: a list of container names, or ["*"] for all')
    grant = Grant(frozenset(entry["roles"]), frozenset(entry["containers"]))
    if "token" in entry:
        return _digest_of(entry["token"], f"the token in {where}"), grant
    if not _all_match([entry["sha256"]], "[0-9a-fA-F]{64}"):
        raise InvalidArgument(f"the sha256 in {where} must be 64 hexadecimal digits")
    return bytes.fromhex(entry["sha256"]), grant


def _all_match(values: object, pattern: str) -> bool:
    if not isinstance(values, list) or not values:
        return False
    return all(isinstance(value, str) and re.fullmatch(pattern, value) for value in values)


def _digest_of(token: object, what: str) -> bytes:
    if not isinstance(token, str) or not re.fullmatch("[!-~]+", token := token.strip()):
        raise InvalidArgument(f"{what} must be a string of printable ASCII, with no spaces")
    if len(token) < _SHORTEST_SAFE:
        _log.warning("%s is short enough to guess; make one with `openssl rand -hex 24`", what)
    return hashlib.sha256(token.encode()).digest()
