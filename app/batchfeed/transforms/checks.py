"""Checks that are made in advance, so that making a batch cannot fail on records that a queue has already taken."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from batchfeed.errors import InvalidArgument
from batchfeed.records.records import Column, Records, not_like, refusal
from batchfeed.schema.component import Components
from batchfeed.schema.steps import Custom, Step
from batchfeed.transforms import custom, images
from batchfeed.transforms.run import shapes_of


def check_records(records: Records) -> None:
    """Refuse the records if a component's steps cannot take one of them, or if its tied components differ."""
    for column in records.columns:
        if causes := refusals(column) or (column.component.like and unequal_lengths(column, records)):
            raise refusal(causes[first := min(causes)], column.component, first)


def unequal_lengths(column: Column, records: Records) -> dict[int, str]:
    """The records in which the column is not as long as the one that it is `like`, in order, each with the cause."""
    for other in records.columns:
        if other.component.name == column.component.like:
            own, wanted = column.lengths[:, 0], other.lengths[:, 0]
            differing = (own != wanted).nonzero()[0].tolist()
            return {record: not_like(column.component, own[record], wanted[record]) for record in differing}
    return {}


def refusals(column: Column) -> dict[int, str]:
    """The records that the component's steps cannot take, in order, each with the cause."""
    component, pipeline = column.component, column.component.pipeline
    if pipeline is None:
        return {}
    causes: dict[int, str] = {}
    if component.variable_axes:
        shapes, which = shapes_of(column)
        by_shape = [_cause(pipeline.check_shape, shape) for shape in shapes]
        if any(by_shape):
            causes = {record: by_shape[number] for record, number in enumerate(which.tolist()) if by_shape[number]}
    if pipeline.converts and _cause(pipeline.check_values, column.elements()):
        by_record = (_cause(pipeline.check_values, value) for value in column.arrays())
        causes = {record: cause for record, cause in enumerate(by_record) if cause} | causes
    return dict(sorted(causes.items()))


def _cause(check: Callable[[Any], None], value: Any) -> str:
    try:
        check(value)
    except InvalidArgument as error:
        return str(error)
    return ""


def check_runnable(components: Components, training: bool, fitting_only: bool = False) -> None:
    """Refuse pipelines whose function or library this process lacks. No library is imported to find out."""
    for component in components:
        if (pipeline := component.pipeline) is None:
            continue
        for step, *_ in pipeline.before_fitted if fitting_only else pipeline.stages(training):
            if isinstance(step, Custom) and step.function is None:
                raise custom.absent(step, component.name)
            _check_library(step)


def check_libraries(components: Components) -> None:
    for component in components:
        for stage in component.pipeline.stages(training=True) if component.pipeline else ():
            _check_library(stage.step)


def _check_library(step: Step) -> None:
    if step.library and find_spec(step.library.partition(".")[0]) is None:
        images.library(step.library)


def has_custom(components: Components, training: bool) -> bool:
    return any(component.pipeline.custom(training) for component in components if component.pipeline)
