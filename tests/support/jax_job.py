"""Steps under JAX, which is imported only after a batch was made. Prints what it saw as JSON.

It is a process of its own because JAX, once it has started its threads, warns at every fork.
"""

import importlib.util
import json
import sys

import numpy as np

import batchfeed as bf

COMPONENTS = [bf.Component("tokens", "int32", [-1]), bf.Component("label", "int64"), bf.Component("name", "text")]
LENGTHS = np.random.default_rng(0).integers(1, 65, 200)
STREAMS = {
    "budget": {"max_tokens": 128, "buckets": [8, 16, 32, 64]},
    "left": {"batch_size": 4, "buckets": [8, 16, 32, 64], "pad_side": "left"},
    "packed": {"batch_size": 2, "pack_to": 64, "max_records": 12},
    "split": {"batch_size": 2, "pack_to": 16, "max_records": 12, "too_long": "split"},
}


def train(jax, stream):
    traced = []

    @jax.jit
    def step(batch):
        traced.append(batch["tokens"].shape)
        return ((batch["tokens"] + 1) * batch.mask("tokens")).sum(), batch.lengths["tokens"] @ batch.valid

    sums = np.sum([step(batch) for batch in stream], axis=0).tolist()
    return {"sums": sums, "traced": sorted(traced), "listed": sorted(shapes["tokens"] for shapes in stream.shapes)}


def main(url, container):
    def filled(lengths):
        queue = bf.Client(url).create_queue(container=container, components=COMPONENTS, durable=False)
        queue.enqueue_many([[[1] * length, 1, "a"] for length in lengths])
        queue.close()
        return queue

    first, second = filled([2, 1, 3]).batches(2, last="pad")
    seen = {"imported": importlib.util.find_spec("jax") and "jax" in sys.modules}
    import jax

    moved = jax.device_put(second, jax.NamedSharding(jax.make_mesh((1,), ("data",)), jax.P("data")))
    seen["moved"] = {
        "arrays": {name: isinstance(value, jax.Array) for name, value in moved.items()},
        "mask": moved.mask("tokens").tolist(),
        "has_step": hasattr(moved, "step"),
        "structures": len(set(map(jax.tree.structure, (first, second, moved)))),
        "shapes": repr(jax.tree.map(np.shape, moved)),
    }
    print(json.dumps(seen | {name: train(jax, filled(LENGTHS).batches(**own)) for name, own in STREAMS.items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
