"""How large a batch will be, worked out from its records' shapes before anything is allocated."""

import math

from batchfeed.batching.batch_format import PACKING_BYTES, Recipe
from batchfeed.errors import TooLarge
from batchfeed.records.records import Records
from batchfeed.records.rows import Ints, largest
from batchfeed.schema.base import brief
from batchfeed.schema.component import Form
from batchfeed.schema.limits import GIB, Limits
from batchfeed.transforms.run import transformed_bytes

Shapes = dict[str, tuple[int, ...]]

_DEFAULT_BYTES = Limits().batch_bytes
_INDEX_BYTES = 8


def filler_length(rows: int) -> int:
    """A batch of fillers alone still gets one position, since few models can take none."""
    return int(rows > 0)


def shape_when_padded(form: Form, lengths: Ints, rows: int, recipe: Recipe) -> tuple[int, ...]:
    """Of a batch of `rows`, fillers included, whose records have these lengths."""
    if not lengths.size:
        longest = [filler_length(rows)] * len(form.variable_axes)
    elif len(form.variable_axes) == 1:
        longest = [largest(lengths)]
    else:
        longest = lengths.max(axis=0, initial=0).tolist()
    if form.name in recipe.shapings:
        longest[0] = recipe.shapings[form.name].padded(longest[0])
    return (rows, *form.shape_with(longest))


def _padded_shapes(records: Records, recipe: Recipe) -> Shapes:
    """The shape of each variable component that is to be padded."""
    rows = max(len(records), recipe.least_rows)
    return {
        column.form.name: shape_when_padded(column.form, column.lengths, rows, recipe)
        for column in records.columns
        if recipe.spec.layout == "padded" and column.form.variable_axes and column.form.name not in recipe.packed
    }


def _positions(shape: tuple[int, ...]) -> int:
    """An empty axis counts as 1, since masks and JSON still spend memory on the other axes."""
    return math.prod(shape) or math.prod(size or 1 for size in shape)


def finished_bytes(records: Records, recipe: Recipe) -> int:
    """The size of the batch that records in their delivered forms make."""
    rows, layout = max(len(records), recipe.least_rows), recipe.spec.layout
    total = rows * _INDEX_BYTES
    for column in records.columns:
        form = column.form
        width = form.dtype.itemsize
        if not form.variable_axes:
            total += rows * form.fixed_bytes
        elif form.name in recipe.packed:
            positions = (recipe.spec.batch_size or 0) * recipe.packed[form.name]
            total += positions * (form.fixed_bytes + PACKING_BYTES)
        elif layout == "padded":
            total += _positions(shape_when_padded(form, column.lengths, rows, recipe)) * width
        else:
            indices = 1 + len(form.shape or ()) if layout == "sparse" else 0
            total += column.element_total * (width + indices * _INDEX_BYTES)
        total += rows * len(form.variable_axes) * _INDEX_BYTES + (column.values.nbytes if form.is_string else 0)
    return total


def check_finished(records: Records, recipe: Recipe, limits: Limits | None) -> None:
    if _is_over(size := finished_bytes(records, recipe), records, limits):
        if not (shapes := _padded_shapes(records, recipe)):
            raise _refusal(records, f"take {size} bytes", "", limits)
        name = max(shapes, key=lambda name: _positions(shapes[name]))
        what = f"be padded to {list(shapes[name])} in {name!r} and take {size} bytes"
        raise _refusal(records, what, ", or for the ragged layout", limits, component=name)


def check_transformed(records: Records, recipe: Recipe, limits: Limits | None) -> None:
    size = sum(transformed_bytes(column, recipe.training) for column in records.columns if column.form.pipeline)
    if _is_over(size, records, limits):
        raise _refusal(records, f"take {size} bytes after its transforms", "", limits)


def _is_over(size: int, records: Records, limits: Limits | None) -> bool:
    if limits is not None:
        return size > limits.batch_bytes
    # A client has no setting, so only what it adds to the records is bounded.
    return size > _DEFAULT_BYTES and size - records.nbytes > _DEFAULT_BYTES


def _refusal(records: Records, would: str, otherwise: str, limits: Limits | None, **details: str) -> TooLarge:
    ids = [] if records.ids is None else records.ids.tolist()
    what = f"the batch of records {brief(ids)} would {would}"
    if limits is None:
        error = TooLarge(
            f"{what}; the records have {records.nbytes} bytes, and a batch that is made in this process may add at "
            f"most {_DEFAULT_BYTES // GIB} GiB to that; ask for fewer records, or shorter ones"
        )
    else:
        error = limits.too_large("batch_bytes", what, f"ask for fewer records{otherwise}")
    error.details |= {"ids": ids, **details}
    return error
