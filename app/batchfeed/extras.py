"""Optional libraries, loaded when they are first used."""

import sys
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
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


def when_imported(module: str, use: Callable[[ModuleType], None]) -> None:
    """Use a library as soon as the program has imported it, which may be never."""
    if sys.modules.get(module) is not None:
        use(import_module(module))
    else:
        sys.meta_path.insert(0, _ImportWatcher(module, use))


class _ImportWatcher:
    """It leaves the finding to the other finders, and only has their loader call back once the module has run."""

    def __init__(self, module: str, use: Callable[[ModuleType], None]) -> None:
        self._module, self._use, self._is_watching = module, use, True

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module or not self._is_watching:
            return None
        self._is_watching = False  # The search below comes through here again.
        try:
            spec = find_spec(name)
        finally:
            self._is_watching = True
        if spec is not None and spec.loader is not None:
            spec.loader = copy(loader := spec.loader)  # A loader may serve other modules too.
            vars(spec.loader)["exec_module"] = partial(self._run, loader)
        return spec

    def _run(self, loader: Any, module: ModuleType) -> None:
        loader.exec_module(module)
        self._is_watching = (
            False  # Leaving `sys.meta_path` would upset another thread's import that is going through it.
        )
        self._use(module)
