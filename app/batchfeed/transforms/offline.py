"""Runs steps on a caller's own arrays, with no queue. The dtype and shape are inferred from the arrays."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from batchfeed.errors import InvalidArgument
from batchfeed.records.convert import to_column
from batchfeed.records.records import Records
from batchfeed.records.tensors import as_array, is_array, snapshot
from batchfeed.schema.base import brief
from batchfeed.schema.component import Component, ResolvedComponent
from batchfeed.schema.dtypes import Array, dtype_name
from batchfeed.schema.shapes import VARIABLE
from batchfeed.schema.steps import SequencePadding, Step
from batchfeed.transforms.checks import check_records
from batchfeed.transforms.run import Constants, transform
from batchfeed.transforms.statistics import checked, fit

_NAME = "records"


def fit_steps(preprocessing: Sequence[Step], given: Any) -> dict[str, Array]:
    records = _records(given, preprocessing, ())
    if not len(records):
        raise InvalidArgument("there are no records to fit on")
    return fit(records, "").get(_NAME, {})


def apply_steps(
    given: Any,
    preprocessing: Sequence[Step] = (),
    augmentation: Sequence[Step] = (),
    statistics: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Array:
    records = _records(given, preprocessing, augmentation)
    component = records.columns[0].component
    wanted = [stage.statistic for stage in component.pipeline.fitted] if component.pipeline else []
    statistics = {} if statistics is None else statistics
    if not isinstance(statistics, Mapping) or set(statistics) != set(wanted):
        raise InvalidArgument(
            f"these steps need the statistics {wanted}, not {brief(statistics)}: pass what fit() gives, or "
            "queue.statistics()[component]"
        )
    key = str(secrets.randbits(64) if seed is None else seed)
    constants = Constants(key, checked([component], {_NAME: statistics} if wanted else {}))
    [column] = transform(records, True, constants).columns
    result = column.component
    if not result.variable_axes:
        return column.elements().reshape(len(records), *result.shape_with(())).copy()
    padding = (component.pipeline and component.pipeline.padding) or SequencePadding()
    longest = column.lengths.max(axis=0, initial=0).tolist()
    shape = result.shape_with(longest if padding.maxlen is None else [padding.maxlen, *longest[1:]])
    return column.padded((len(records), *shape), left=padding.padding == "pre")


def _records(given: Any, preprocessing: Sequence[Step], augmentation: Sequence[Step]) -> Records:
    values: Any
    if is_array(given) and (values := as_array(given)).ndim and values.dtype != object:
        dtype, shape = values.dtype, list(values.shape[1:])
    elif isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        arrays = [as_array(snapshot(record)) for record in given]
        # An empty list tells nothing of the dtype, nor of the axes inside it.
        known = [array for array in arrays if array.size] or arrays or [np.empty(0, np.float32)]
        if len({(array.ndim, array.dtype.kind in "SUO") for array in known}) > 1:
            raise InvalidArgument("the records differ in rank, or mix numbers and strings")
        dtype = np.result_type(*{array.dtype for array in known})
        values = [array if array.size or array.ndim == known[0].ndim else [] for array in arrays]
        sizes = zip(*(array.shape for array in known), strict=True)
        shape = [axis[0] if len(set(axis)) == 1 else VARIABLE for axis in sizes]
        shape[:1] = [VARIABLE] if shape and len(known) < len(arrays) else shape[:1]
    else:
        raise InvalidArgument(f"expected an array of records or a list of them, got {brief(given)}")
    if shape and any(isinstance(step, SequencePadding) for step in preprocessing):
        shape[0] = VARIABLE
    name: Any = dtype_name(dtype)
    component = Component(_NAME, name, shape, data_preprocessing=preprocessing, data_augmentation=augmentation)
    records = Records([to_column(ResolvedComponent(component), values)], np.arange(len(values)))
    check_records(records)
    return records
