"""The shapes that a stream's batches can have, where the options settle them in advance."""

from batchfeed.batching.batch_format import NO_OPTIONS, BatchFormat

Shapes = dict[str, tuple[int, ...]]  # By component.


def possible_shapes(batch_format: BatchFormat) -> list[Shapes] | None:
    """None if a shape depends on the records, or on how many are left at the end."""
    formats = [batch_format.in_bucket(bucket) for bucket in batch_format.buckets] or [batch_format]
    shapes = [own for each in formats if (own := _shapes(each)) is not None]
    return shapes or None


def _shapes(batch_format: BatchFormat) -> Shapes | None:
    spec, shapes = batch_format.spec, {}
    if batch_format.buckets or batch_format.packed:
        rows = batch_format.least_rows
    else:
        rows = 0 if batch_format.budgets or spec.ending == "partial" else spec.batch_size or 0
    for name, component in batch_format.components.items():
        options = batch_format.length_options.get(name, NO_OPTIONS)
        lengths = [length for length in (options.pack_to, options.pad_to, *options.buckets) if length is not None]
        if not rows or len(lengths) != len(component.variable_axes):
            return None
        shapes[name] = ((options.pack_to and spec.batch_size) or rows, *component.shape_with(lengths))
    return shapes
