"""How large a batch will be, worked out from its records' shapes before anything is allocated."""

import math

from batchfeed.batching.recipe import PACKING_BYTES, PLAIN, Recipe, Shaping
from batchfeed.errors import TooLarge
from batchfeed.records.records import Column, Records
from batchfeed.schema.base import brief
from batchfeed.schema.limits import Limits
from batchfeed.transforms.run import transformed_bytes

_DEFAULT_BYTES = Limits().batch_bytes
_INDEX_BYTES = 8


def row_count(records: Records, recipe: Recipe) -> int:
    """Fillers included."""
    spec = recipe.spec
    if spec.ending == "pad" and not recipe.packed:
        return max(len(records), 1 if recipe.budgets else spec.batch_size or 0)
    return len(records)


def shape_when_padded(column: Column, rows: int, shaping: Shaping) -> tuple[int, ...]:
    # A batch of fillers alone still gets one position, since few models can take none.
    longest = column.lengths.max(axis=0, initial=int(rows > 0 and not len(column.lengths))).tolist()
    return (rows, *column.form.shape_with([*map(shaping.padded, longest[:1]), *longest[1:]]))


def finished_bytes(records: Records, recipe: Recipe) -> int:
    """The size of the batch that records in their delivered forms make."""
    rows, layout = row_count(records, recipe), recipe.spec.layout
    total = rows * _INDEX_BYTES
    for column in records.columns:
        form = column.form
        width = form.dtype.itemsize
        if not form.variable_axes:
            total += rows * form.fixed_elements * width
        elif form.name in recipe.packed:
            positions = (recipe.spec.batch_size or 0) * recipe.packed[form.name]
            total += positions * (form.fixed_elements * width + PACKING_BYTES)
        elif layout == "padded":
            # An empty axis counts as 1, since masks and JSON still spend memory on the other axes.
            shape = shape_when_padded(column, rows, recipe.shapings.get(form.name, PLAIN))
            total += math.prod([size or 1 for size in shape]) * width
        else:
            indices = 1 + len(form.shape or ()) if layout == "sparse" else 0
            total += column.element_total * (width + indices * _INDEX_BYTES)
        total += rows * len(form.variable_axes) * _INDEX_BYTES + (column.values.nbytes if form.is_string else 0)
    return total


def check_finished(records: Records, recipe: Recipe, limits: Limits | None) -> None:
    if (size := finished_bytes(records, recipe)) > _allowed(records, limits):
        varying = [column for column in records.columns if column.form.variable_axes]
        if not varying or recipe.spec.layout != "padded" or recipe.packed:
            raise _refusal(records, f"take {size} bytes", "", limits)
        rows = row_count(records, recipe)
        shapes = {
            column.form.name: shape_when_padded(column, rows, recipe.shapings.get(column.form.name, PLAIN))
            for column in varying
        }
        name = max(shapes, key=lambda name: math.prod(size or 1 for size in shapes[name]))
        what = f"be padded to {list(shapes[name])} in {name!r} and take {size} bytes"
        raise _refusal(records, what, ", or for the ragged layout", limits, component=name)


def check_transformed(records: Records, recipe: Recipe, limits: Limits | None) -> None:
    size = sum(transformed_bytes(column, recipe.training) for column in records.columns if column.form.pipeline)
    if size > _allowed(records, limits):
        raise _refusal(records, f"take {size} bytes after its transforms", "", limits)


def _allowed(records: Records, limits: Limits | None) -> int:
    """A client has no setting, so only what it adds to the records is bounded."""
    return _DEFAULT_BYTES + records.nbytes if limits is None else limits.batch_bytes


def _refusal(records: Records, would: str, otherwise: str, limits: Limits | None, **details: str) -> TooLarge:
    ids = [] if records.ids is None else records.ids.tolist()
    what, advice = f"the batch of records {brief(ids)} would {would}", f"ask for fewer records{otherwise}"
    if limits is None:
        error = TooLarge(f"{what}, which is over {_DEFAULT_BYTES} more than they hold; {advice}")
    else:
        error = limits.too_large("batch_bytes", what, advice)
    error.details |= {"ids": ids, **details}
    return error
