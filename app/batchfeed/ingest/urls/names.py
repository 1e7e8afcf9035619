"""Which names are URLs, how they are shown, and whether one lies below another."""

import hashlib
import re
from collections.abc import Sequence
from urllib.parse import unquote

from batchfeed.errors import InvalidArgument

# For each scheme, the library with which fsspec reads it.
LIBRARIES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub", "http": "aiohttp", "https": "aiohttp"}

_URL = re.compile(
    r"(?P<scheme>[a-zA-Z][\w+.:-]*)://(?P<user>[^/?#]*@)?(?P<host>[^/]*?)(?P<path>(?:[/?#].*)?)", re.DOTALL
)
# A server may take any of these for a step upwards, for a separator, or for something other than the path.
_ODD_SEGMENT = re.compile(r"\A[. ]*(;.*)?\Z|[/\\\x00-\x1f\x7f]|::|%[0-9a-fA-F]{2}", re.DOTALL)


def is_url(name: str) -> bool:
    return _URL.fullmatch(name) is not None


def is_web(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def scheme_of(url: str) -> str:
    return url.partition("://")[0].lower()


def shown(url: str) -> str:
    """The URL without a password or a query, which may be a secret. A digest keeps two queries apart."""
    found = _URL.fullmatch(url)
    assert found is not None
    path, mark, query = found["path"].partition("?") if is_web(url) else (found["path"], "", "")
    digest = hashlib.sha256(ascii(query).encode()).hexdigest()[:8] if mark else ""
    return f"{found['scheme']}://{found['host']}{path}{mark}{digest}"


def check_root(root: str) -> None:
    found = _URL.fullmatch(root)
    if not found or scheme_of(root) not in LIBRARIES or not found["host"] or found["user"] or re.search("[?#*]", root):
        raise InvalidArgument(
            f"--data-root {shown(root)!r} must be a URL of {', '.join(LIBRARIES)} that names a bucket or a host, "
            "with no password, query or wildcard"
        )


def lies_below(url: str, roots: Sequence[str]) -> bool:
    """It must be spelled as a root is, and go on with plain segments. No spelling is normalized into another."""
    for root in roots:
        if url == (root := root.rstrip("/")) or url.startswith(f"{root}/"):
            rest = url[len(root) + 1 :].removesuffix("/")
            has_query = is_web(url) and re.search("[?#]", rest)
            if not has_query and not any(_ODD_SEGMENT.search(unquote(each)) for each in rest.split("/") if rest):
                return True
    return False
