"""A `Batch` as a JAX pytree.

JAX compiles again whenever a tree's fixed part changes, so that part holds nothing which differs between batches.
`step` and `epoch` are no leaves either, since a batch with scalars could not be sharded by rows.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from batchfeed.schema.batch import Layout
from batchfeed.schema.component import Component, ResolvedComponent

_FIELDS = ("ids", "lengths", "segment_ids", "positions", "cumulative_lengths")

_Declared = tuple[tuple[str, str, tuple[int, ...] | None], ...]  # Each component's name, dtype and shape.


class _Structure(NamedTuple):
    components: _Declared
    layout: Layout
    padded_left: frozenset[str]


def register(batch_type: type[Any], jax: Any) -> None:
    trees = jax.tree_util

    def flatten(batch: Any) -> tuple[list[tuple[Any, Any]], _Structure]:
        numeric = [each for each in batch._components.values() if not each.is_string]  # JAX has no arrays of strings.
        children = [(trees.DictKey(each.name), batch[each.name]) for each in numeric]
        children += [(trees.GetAttrKey(field), getattr(batch, field)) for field in _FIELDS]
        declared = tuple((each.name, each.dtype_name, each.shape) for each in numeric)
        return children, _Structure(declared, batch.layout, frozenset(batch._padded_left))

    def unflatten(structure: _Structure, children: Sequence[Any]) -> Any:
        components = _resolved(structure.components)
        arrays = dict(zip(components, children, strict=False))
        batch = batch_type(components, arrays, None, None, structure.layout, None, None, {}, structure.padded_left)
        vars(batch).update(zip(_FIELDS, children[len(components) :], strict=True))
        del batch.step, batch.epoch, batch.skipped
        return batch

    trees.register_pytree_with_keys(batch_type, flatten, unflatten)


@lru_cache(128)
def _resolved(components: _Declared) -> dict[str, ResolvedComponent]:
    return {name: ResolvedComponent(Component(name, dtype, shape)) for name, dtype, shape in components}
