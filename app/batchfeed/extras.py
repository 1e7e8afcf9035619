"""Optional libraries, loaded when they are first used."""

from importlib import import_module
from typing import Any

from batchfeed.errors import InvalidArgument


def need(module: str, extra: str, purpose: str) -> Any:
    """The module, or an error that says how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        # Without -e, a copy would replace an editable install, and later edits would have no effect.
        raise InvalidArgument(
            f"{purpose} needs {error.name}, which is missing; in batchfeed's folder, run: pip install -e '.[{extra}]'"
        ) from None
