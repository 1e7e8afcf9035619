"""Users' own functions. Whatever goes wrong in one becomes an error that names it and the records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import to_column
from batchfeed.records.rows import Ints
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.schema.steps import Custom, Tensor


@dataclass(frozen=True)
class OnBatch:
    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()

    def __call__(self, batch: Array, seeds: Array) -> Any:
        return self.function(batch, *self.arguments)


@dataclass(frozen=True)
class OnRecord:
    function: Callable[[Array, np.random.Generator], Any]

    def __call__(self, batch: Array, seeds: Array) -> Any:
        return [self.function(batch[row, ...], np.random.default_rng(seed)) for row, seed in enumerate(seeds)]


def absent(step: Custom, component: str) -> InvalidArgument:
    return InvalidArgument(
        f"component {component!r} has the custom step {step.name!r}, which runs only in a Python client that has the "
        "function: pass the same components to create_queue there, or ask for the raw layout",
        component=component,
    )


def call(step: Custom, component: str, batch: Array, declared: Tensor, seeds: Array, ids: Ints) -> list[Array]:
    """Call the step's function, and check that each record it gives has the `declared` dtype and shape."""
    if step.function is None:
        raise absent(step, component)

    def failure(what: str) -> InvalidArgument:
        where = f"custom step {step.name!r} of component {component!r}, on records {brief(ids.tolist())}"
        return InvalidArgument(f"{where}, {what}", component=component, ids=ids.tolist())

    try:
        result = step.function(batch, seeds)
    except Exception as error:
        raise failure(f"raised {type(error).__name__}: {error}") from error
    try:
        values = to_column(ResolvedComponent(Component(component, *declared)), result).arrays()
        # `Component` reads a size of 0 as variable, so the conversion alone would miss a change along an empty axis.
        if step.shape is None and any(value.shape != declared.shape for value in values):
            raise InvalidArgument("a record changed its shape")
    except InvalidArgument as error:
        raise failure(
            f"did not give {declared.dtype}{list(declared.shape)} ({error}); declare any new dtype= or shape="
        ) from None
    if len(values) != len(batch):
        raise failure(f"gave {len(values)} records for {len(batch)}")
    return values
