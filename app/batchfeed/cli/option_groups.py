"""Options that several commands take are declared once, as the fields of a dataclass. Typer has no such groups."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer should see it: each parameter whose type is a dataclass is replaced by that one's fields."""
    own = signature(command).parameters
    groups = {name: signature(own[name].annotation).parameters for name in own if is_dataclass(own[name].annotation)}

    @wraps(command)
    def run(**given: Any) -> None:
        for name, fields in groups.items():
            given[name] = own[name].annotation(**{field: given.pop(field) for field in fields})
        command(**given)

    flat = [each for name in own for each in groups.get(name, {name: own[name]}).values()]
    run.__signature__ = Signature([each.replace(kind=Parameter.KEYWORD_ONLY) for each in flat])  # type: ignore[attr-defined]
    return run
