"""How much of a batch is not padding. Only lengths are used, since the client may be the one to build the batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from batchfeed.batching.batch_format import NO_OPTIONS, BatchFormat
from batchfeed.engine.state.subscription import DealtSteps
from batchfeed.records.rows import Ints
from batchfeed.schema.component import Components


def count_elements(
    components: Components,
    all_lengths: Mapping[str, Ints],
    counts: Sequence[int],
    batch_format: BatchFormat,
    dealt: DealtSteps | None = None,
) -> tuple[float, float]:
    """The real elements in the variable components of batches of `counts` records, and all their elements.

    A component is left out if its lengths are not known until its pipeline has run.
    """
    spec, rows = batch_format.spec, np.array([count for count in counts if count], np.int64)
    varying = [component for component in components if component.shape and component.variable_axes]
    known = batch_format.delivered_lengths({each.name: all_lengths[each.name][:, 0] for each in varying})
    if dealt is not None and dealt.spans is not None:
        begin, end = dealt.spans.T
        known = {**known, **{name: np.minimum(known[name], end) - begin for name in batch_format.packed}}
    measured = [component for component in varying if component.name in known]
    if spec.layout != "padded" or not len(rows) or not measured:
        return 0, 0
    starts = np.cumsum(rows) - rows
    kept = np.ones(sum(counts), bool)
    if spec.too_long != "truncate" and batch_format.limits:
        kept = ~batch_format.too_long(known, sum(counts))
        rows = np.add.reduceat(kept, starts, dtype=np.int64)
    rows = np.maximum(rows, batch_format.least_rows)
    if dealt is not None and dealt.buckets:
        buckets = np.array(dealt.buckets)[np.flatnonzero(counts)]
        rows = batch_format.rows_in(buckets)
    real = whole = 0.0
    for component in measured:
        shaping = batch_format.length_options.get(component.name, NO_OPTIONS)
        lengths = all_lengths[component.name].astype(np.float64)
        lengths[:, 0] = known[component.name]
        lengths[~kept] = 0
        if shaping.limit is not None:
            lengths[:, 0] = np.minimum(lengths[:, 0], shaping.limit)
        if shaping.pack_to:
            positions = len(rows) * (spec.batch_size or 0) * shaping.pack_to
        else:
            longest = np.maximum.reduceat(lengths, starts)
            longest[:, 0] = buckets if shaping.buckets else shaping.padded(longest[:, 0])
            positions = longest.prod(axis=1) @ rows
        real += float(lengths.prod(axis=1).sum()) * component.fixed_elements
        whole += float(positions) * component.fixed_elements
    return real, whole
