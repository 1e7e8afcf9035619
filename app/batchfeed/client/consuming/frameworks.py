"""Recognises the libraries that do not train on each batch before they ask for the next.

None of them tells a dataset so, and users' own datasets and generators may lie in between. So they are recognised by
the functions on the call stack while a batch is asked for. Only functions that fetch data count: a callback or a
training step that reads a stream is an ordinary loop.
"""

import inspect
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

# What a refusal tells the user to do, for each library.
_MANUAL = "QueueDataset(queue, ..., consumer='run-7', ack='manual', {})"
_IN_LIGHTNING = _MANUAL.format("rank=trainer.global_rank, world_size=trainer.world_size")
_IN_ACCELERATE = _MANUAL.format("distributed=accelerator")
ADVICE = {
    "Lightning": "Give it a batchfeed.lightning.QueueDataModule: see docs/frameworks.md",
    "Trainer": "Give a QueueDataset to batchfeed.transformers.QueueTrainer: see docs/frameworks.md",
    "Accelerate": f"Leave the data out of prepare() and skip_first_batches(), and loop over {_IN_ACCELERATE}: see "
    "'Accelerate' in docs/frameworks.md",
    "prediction": f"Predict on {_IN_LIGHTNING}, and call dataset.commit(dataset.state_dict(step=batch.step)) once a "
    "batch's predictions are written",
    "evaluation": "Evaluate on a queue with keep=True, through QueueTrainer or QueueDataModule: see docs/frameworks.md",
    "workers": "Use DataLoader(dataset, batch_size=None, num_workers=0); a stream already prefetches in the background",
    "DataLoader": "Give the loader's batch size to the queue. If the dataset yields whole batches, also use "
    "DataLoader(dataset, batch_size=None)",
    "torchdata": "Give your dataset a state_dict() and a load_state_dict() that call the stream's",
    "background": "Loop over the stream itself, which prefetches; or use batches(consumer='run-7', ack='manual'), and "
    "commit state_dict(step=batch.step) once that batch is done",
}

# What makes each library see the processes that a launcher has started.
_TO_JOIN = {
    "Lightning": "Give its Trainer devices and num_nodes that multiply to that number",
    "Trainer": "On a CPU, give TrainingArguments use_cpu=True",
    "Accelerate": "On a CPU, use Accelerator(cpu=True)",
}

_LIGHTNING = "lightning.pytorch."
_ACCELERATE = "accelerate.data_loader."
_TRAINER = "transformers.trainer.Trainer."
_IN_BACKGROUND = {
    "torchdata.nodes._populate_queue._populate_queue": "torchdata's background thread",
    "concurrent.futures._base.Executor.map": "Executor.map",
    "multiprocessing.pool.Pool._guarded_task_generation": "Pool.imap",
    "multiprocessing.pool.Pool._map_async": "Pool.map",
    "torch.utils.data.datapipes.iter.combinatorics.ShufflerIterDataPipe.__iter__": "a DataPipe's shuffle",
}
_TUNERS = {_LIGHTNING + "tuner.lr_finder._lr_find", _LIGHTNING + "tuner.batch_size_scaling._scale_batch_size"}
_FAST_FORWARDS = {
    "torchdata.stateful_dataloader.stateful_dataloader._StatefulSingleProcessDataLoaderIter.load_state_dict",
    "torchdata.nodes.adapters.IterableWrapper.reset",
}

Stack = dict[str, FrameType]


@dataclass(frozen=True)
class Caller:
    """A library that is asking for a batch, and what it does with batches."""

    name: str
    advice: str
    fault: str | None = None  # How it loses or repeats records, whatever the stream's options.
    asks_early: bool = False  # It asks for a batch before the last one has been trained on.
    holds_batches: bool = False  # Even between two training steps, it has batches that are not trained on.
    holds_many: bool = False  # So many that they outlast the stream's end.
    leaves_loops: bool = False  # It ends an epoch by leaving its loop.
    cuts_rows: bool = False  # It cuts every component to the first one's number of rows.
    is_framework: bool = False  # It runs a model on the batches, and so expects all of them.
    validates: bool = False  # It evaluates during training, and so more than once.
    reports_at_end: bool = False  # It evaluates once, and has no result until its loop ends.
    is_tuning: bool = False  # It will undo its training on these batches.
    is_resuming: bool = False
    replica: int | None = None  # Which data-parallel copy of the model it trains.


def find_caller() -> Caller | None:
    """The library on whose behalf the calling code runs, or None in an ordinary loop."""
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        fault = "reads ahead in another process, which cannot know what has been trained on"
        return Caller("a DataLoader's worker", ADVICE["workers"], fault)
    stack = _stack()
    return _torchdata(stack) or _hugging_face(stack) or _lightning(stack) or _background(stack) or _data_loader(stack)


def unseen_processes(framework: str, processes: int) -> str | None:
    """The fault, if torchrun or the like has started several processes and the framework counts only one."""
    launched = int(os.environ.get("WORLD_SIZE") or 1)
    if processes > 1 or launched <= 1:
        return None
    return (
        f"{framework} sees one process where {launched} were launched (WORLD_SIZE), so each would train a model of "
        f"its own. {_TO_JOIN[framework]}"
    )


def first_to_claim(place: str, replica: int) -> int:
    """The replica that first named this place to the job's store. Unlike a collective, this waits for no process."""
    distributed = sys.modules["torch.distributed"]
    if not (distributed.is_available() and distributed.is_initialized()):
        return replica
    store = distributed.distributed_c10d._get_default_store()
    return int(store.compare_set(f"batchfeed/{distributed.get_world_size()}/{place}", "", str(replica)))


def _stack() -> Stack:
    """The running functions by their full names, the innermost first."""
    stack: Stack = {}
    frame: FrameType | None = sys._getframe(2)  # The two frames that hold the result would form a cycle with it.
    while frame is not None:
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        if name == "multiprocessing.process.BaseProcess._bootstrap":
            break  # A forked process still has its parent's frames beyond this one.
        stack.setdefault(name.replace("pytorch_lightning.", _LIGHTNING), frame)
        frame = frame.f_back
    return stack


def _local(stack: Stack, function: str, variable: str = "self") -> Any:
    return stack[function].f_locals.get(variable) if function in stack else None


def _torchdata(stack: Stack) -> Caller | None:
    if _FAST_FORWARDS.isdisjoint(stack):
        return None
    return Caller("torchdata", ADVICE["torchdata"], "resumes a dataset that has no state by throwing batches away")


def _hugging_face(stack: Stack) -> Caller | None:
    """Accelerate's loaders, and Trainer, which uses them unless it is given a loader of the user's."""
    evaluates = _is_looping(stack, _TRAINER + "evaluation_loop")
    accumulates = _local(stack, _TRAINER + "get_batch_samples", "num_batches")
    dispatcher = _local(stack, _ACCELERATE + "DataLoaderDispatcher.__iter__")
    reads_ahead = dispatcher is not None or _ACCELERATE + "DataLoaderShard.__iter__" in stack
    fault = _accelerate_fault(stack)
    if not (evaluates or accumulates or reads_ahead or fault):
        return None
    trainer = _local(stack, _TRAINER + "train")
    name = "Trainer" if evaluates or trainer else "Accelerate"
    advice = ADVICE["evaluation" if evaluates else name]
    replica = _trainer_replica(trainer) if trainer and accumulates else None
    if replica is not None and (unseen := unseen_processes(name, trainer.args.world_size)):
        advice, replica = f"{unseen}. {advice}", int(os.environ.get("RANK", 0))
    return Caller(
        name,
        advice,
        fault,
        asks_early=reads_ahead or (accumulates or 1) > 1,
        holds_batches=reads_ahead,
        cuts_rows=dispatcher is not None,
        is_framework=True,
        validates=evaluates and trainer is not None,
        reports_at_end=evaluates and trainer is None,
        is_resuming=bool(accumulates and _local(stack, _TRAINER + "train", "resume_from_checkpoint")),
        replica=replica,
    )


def _trainer_replica(trainer: Any) -> int:
    """Neighbouring processes share one copy of the model in tensor, context and sequence parallelism."""
    sizes = (getattr(trainer, f"get_{kind}_size", lambda: 1)() for kind in ("tp", "cp", "sp"))
    return int(trainer.args.process_index // math.prod(sizes))


def _accelerate_fault(stack: Stack) -> str | None:
    for function in stack:
        if not (function.startswith(_ACCELERATE) and function.endswith((".__iter__", ".set_epoch"))):
            continue
        loader = _local(stack, function)
        if getattr(loader, "skip_batches", 0):
            return f"would throw away {loader.skip_batches} batches to resume, but a queue does not start over"
        if ".IterableDatasetShard." in function and loader.num_processes > 1:
            return "would have each process throw away all but its own share of the batches that it takes"
        if ".DataLoaderDispatcher." in function and loader.state.num_processes > 1:
            return "would read on the first process alone, and repeat records to fill the last step"
    return None


def _is_looping(stack: Stack, function: str) -> bool:
    """Whether the function is asking an iterator for an item, as opposed to calling anything else."""
    called = next((frame.f_code for frame in stack.values() if frame.f_back is stack.get(function, False)), None)
    return called is not None and (called.co_name == "__next__" or bool(called.co_flags & inspect.CO_GENERATOR))


def _lightning(stack: Stack) -> Caller | None:
    fetcher = _local(stack, _LIGHTNING + "loops.fetchers._DataFetcher.__next__")
    if fetcher is None:
        return None
    reads_ahead = fetcher.length is None and getattr(fetcher, "prefetch_batches", 0) > 0
    fitting = _local(stack, _LIGHTNING + "trainer.trainer.Trainer._fit_impl")
    # A resumed Lightning also begins to read the validation data outside the loop's `run`.
    evaluates = any(function.startswith(_LIGHTNING + "loops.evaluation_loop._EvaluationLoop.") for function in stack)
    prediction = _local(stack, _LIGHTNING + "loops.prediction_loop._PredictionLoop.run")
    writes = prediction is not None and _writes_each_batch(prediction)
    trainer = None if evaluates or prediction else fitting
    # The stream would refuse at the first checkpoint too, but that may be hours of training away.
    saves_state = (
        trainer and trainer.checkpoint_callbacks and any(map(_has_our_state, fetcher.combined_loader.flattened))
    )
    checkpoint = Path((trainer and trainer.ckpt_path) or "").name
    return Caller(
        "Lightning",
        ADVICE["prediction" if prediction else "evaluation" if evaluates else "Lightning"],
        "reads a batch ahead, and would save this loader's state as if it had trained on that batch"
        if reads_ahead and saves_state
        else None,
        asks_early=reads_ahead,
        holds_batches=reads_ahead,
        leaves_loops=trainer is not None and fetcher.length is not None,
        is_framework=True,
        validates=evaluates and fitting is not None,
        reports_at_end=fitting is None and not writes,
        is_tuning=trainer is not None and not _TUNERS.isdisjoint(stack),
        is_resuming=bool(checkpoint) and not checkpoint.startswith((".lr_find_", ".scale_batch_size_")),
        replica=((trainer and trainer.distributed_sampler_kwargs) or {}).get("rank"),
    )


def _writes_each_batch(prediction: Any) -> bool:
    intervals = (getattr(callback, "interval", None) for callback in prediction.trainer.callbacks)
    return not prediction.return_predictions or any(getattr(interval, "on_batch", False) for interval in intervals)


def _has_our_state(loader: Any) -> bool:
    state_dict = getattr(getattr(loader, "dataset", loader), "state_dict", None)
    return hasattr(loader, "state_dict") and getattr(state_dict, "__module__", "").startswith("batchfeed.")


def _background(stack: Stack) -> Caller | None:
    for function, name in _IN_BACKGROUND.items():
        if function in stack:
            return Caller(name, ADVICE["background"], asks_early=True, holds_batches=True, holds_many=True)
    return None


def _data_loader(stack: Stack) -> Caller | None:
    gathered = _local(stack, "torch.utils.data._utils.fetch._IterableDatasetFetcher.fetch", "data")
    return Caller("a DataLoader with a batch_size", ADVICE["DataLoader"], asks_early=True) if gathered else None
