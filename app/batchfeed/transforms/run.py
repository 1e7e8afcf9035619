"""Runs pipelines on records. Records of one shape go through a step together, so no step ever sees padding."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import to_column
from batchfeed.records.records import Column, Records
from batchfeed.records.rows import Ints
from batchfeed.schema.base import brief
from batchfeed.schema.component import ResolvedComponent
from batchfeed.schema.dtypes import Array
from batchfeed.schema.pipeline import Stage
from batchfeed.schema.steps import Custom, Step, Tensor
from batchfeed.transforms import custom
from batchfeed.transforms.draws import choose
from batchfeed.transforms.operations import operate

Statistics = Mapping[str, Mapping[str, Array]]

# Records are transformed in runs of about this many values, which bounds the temporary memory.
_RUN_SIZE = 2**20


@dataclass(frozen=True)
class Constants:
    """What a queue's transforms depend on besides the record: the seed of the random choices, and the statistics."""

    key: str = ""
    statistics: Statistics = field(default_factory=dict)


class Group(NamedTuple):
    """Records of one shape, stacked."""

    rows: Ints  # The records' indices in their column.
    values: Array


def transform(records: Records, training: bool, constants: Constants) -> Records:
    """The records after their pipelines. The resulting components have none, so a second call changes nothing."""
    assert records.ids is not None
    if records.epoch:  # A subscription repeats the same ids, and each of its epochs must be augmented anew.
        constants = replace(constants, key=f"{constants.key}:epoch {records.epoch}")
    columns = []
    for column in records.columns:
        if column.component.pipeline is not None:
            groups = run_stages(column, records.ids, training, constants)
            column = _column_of(column.component.delivered(training), list(groups), len(records))
        columns.append(column)
    return Records(columns, records.ids, records.epoch)


def shapes_of(column: Column) -> tuple[list[tuple[int, ...]], Ints]:
    """The distinct shapes of a column's records, and which of them each record has."""
    component, lengths = column.component, column.lengths
    if not component.variable_axes:
        return [component.shape_with(())], np.zeros(len(lengths), np.int64)
    if len(component.variable_axes) == 1:
        sizes, places = np.unique(lengths[:, 0], return_inverse=True)
        return [component.shape_with([size]) for size in sizes.tolist()], places
    numbers: dict[tuple[int, ...], int] = {}
    which = [numbers.setdefault(own, len(numbers)) for own in map(tuple, lengths.tolist())]
    return list(map(component.shape_with, numbers)), np.array(which, np.int64)


def transformed_bytes(column: Column, training: bool) -> int:
    """The size of a column after its pipeline, worked out from its shapes."""
    assert column.component.pipeline is not None
    if not (delivered := column.component.delivered(training)).variable_axes:
        return len(column.lengths) * delivered.fixed_bytes
    shapes, which = shapes_of(column)
    sizes = [abs(math.prod(column.component.pipeline.outcome(training, shape).tensor.shape)) for shape in shapes]
    return int(np.array(sizes, np.int64)[which].sum()) * delivered.dtype.itemsize


def run_stages(
    column: Column, ids: Ints, training: bool, constants: Constants, until: Stage | None = None
) -> Iterator[Group]:
    """Run the column's pipeline, to its end or `until` a stage, and give the records in groups of one shape."""
    component, pipeline = column.component, column.component.pipeline
    assert pipeline is not None
    stages = [stage for stage in pipeline.stages(training) if until is None or stage.number < until.number]
    choices = [choose(stage.step, f"{constants.key}:{component.name}:{stage.number}", ids) for stage in stages]
    unchecked = not pipeline.lengths_are_known(training)
    for groups in _runs(column, training):
        for stage, chosen in zip(stages, choices, strict=True):
            if unchecked:
                _check_shapes(stage, component, pipeline.outcome(training, before=stage).tensor, groups, ids)
            if isinstance(stage.step, Custom):
                assert chosen is not None
                tensor = pipeline.outcome(training, before=stage).tensor
                groups = _merged(_call(stage.step, component, tensor, groups, chosen, ids))
            else:
                statistic = constants.statistics[component.name][stage.statistic] if stage.statistic else stage.given
                groups = _merged(_operate(stage.step, groups, chosen, statistic))
        yield from groups


def _check_shapes(
    stage: Stage, component: ResolvedComponent, tensor: Tensor, groups: Sequence[Group], ids: Ints
) -> None:
    """Check that a stage can take what a custom step gave, which could not be known when the records were enqueued."""
    for rows, values in groups:
        try:
            stage.step.output(tensor._replace(shape=values.shape[1:]))
        except InvalidArgument as error:
            own = ids[rows].tolist()
            where = f"component {component.name!r} of records {brief(own)}, {stage.step.method}"
            raise InvalidArgument(f"{where}: {error}", component=component.name, ids=own) from None


def _operate(step: Step, groups: Sequence[Group], chosen: Array | None, statistic: Array | None) -> list[Group]:
    with np.errstate(all="ignore"):  # NaN and infinity are data, and pass through.
        return [
            Group(rows, operate(step, values, None if chosen is None else chosen[rows], statistic))
            for rows, values in groups
        ]


def _call(
    step: Custom, component: ResolvedComponent, tensor: Tensor, groups: Sequence[Group], seeds: Array, ids: Ints
) -> Iterator[Group]:
    for rows, batch in groups:
        declared = step.output(tensor._replace(shape=batch.shape[1:]))
        yield from _singly(rows, custom.call(step, component.name, batch, declared, seeds[rows], ids[rows]))


def _singly(rows: Ints, values: Iterable[Array]) -> Iterator[Group]:
    return (Group(rows[place : place + 1], value[None].copy()) for place, value in enumerate(values))


def _runs(column: Column, training: bool) -> Iterator[list[Group]]:
    """Copies of the records, in consecutive runs, each grouped by shape. A custom step gets the whole batch."""
    pipeline, count = column.component.pipeline, len(column.lengths)
    assert pipeline is not None
    if not count:
        return
    shapes, _ = shapes_of(column)
    largest = max(pipeline.outcome(training, shape).working_size for shape in shapes)
    size = count if pipeline.custom(training) else max(1, _RUN_SIZE // max(1, largest))
    for start in range(0, count, size):
        rows = np.arange(start, min(start + size, count))
        run = column.slice(start, start + len(rows))
        if len(shapes) == 1:
            yield [Group(rows, _own_elements(run).reshape(len(rows), *shapes[0]))]
        else:
            yield _merged(_singly(rows, run.arrays()))


def _own_elements(column: Column) -> Array:
    """A copy of the elements, for steps to overwrite. If the rows are not packed, joining them has made the copy."""
    elements = column.elements()
    return elements.copy() if column.values.is_packed else elements


def _merged(groups: Iterable[Group]) -> list[Group]:
    by_shape: dict[tuple[int, ...], list[Group]] = {}
    for group in groups:
        by_shape.setdefault(group.values.shape[1:], []).append(group)
    return [alike[0] if len(alike) == 1 else _joined(alike) for alike in by_shape.values()]


def _joined(groups: Sequence[Group]) -> Group:
    rows, values = (np.concatenate(parts) for parts in zip(*groups, strict=True))
    if (rows[1:] > rows[:-1]).all():
        return Group(rows, values)
    order = rows.argsort()
    return Group(rows[order], values[order])


def _column_of(component: ResolvedComponent, groups: Sequence[Group], count: int) -> Column:
    if groups and not component.variable_axes:
        values = _merged(groups)[0].values
        if component.is_string:
            return to_column(component, values)
        return Column.of_numbers(component, np.empty((count, 0), np.int64), values)
    arrays: list[Array | None] = [None] * count
    for group in groups:
        for place, row in enumerate(group.rows.tolist()):
            arrays[row] = group.values[place, ...]
    return to_column(component, arrays)
