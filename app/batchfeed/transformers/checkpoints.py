"""The data's position in Trainer's own checkpoints."""

import json
import logging
import re
import zipfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from batchfeed.errors import InvalidArgument
from batchfeed.torch.training import TrainingData

_log = logging.getLogger("batchfeed")


class QueueState(TrainerCallback, ExportableState):
    """Trainer saves this callback's state. It holds nothing else, as Trainer may replace it with one made from that."""

    def __init__(self, position: dict[str, Any] | None = None) -> None:
        self.position = position

    def state(self) -> dict[str, Any]:
        return {"args": {"position": self.position}, "attributes": {}}

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        state.stateful_callbacks.setdefault(QueueState.__name__, self.state())  # A plain Trainer's state lacks it.


def checkpoints_kept(args: TrainingArguments) -> int | None:
    """How many of the latest. The best one may be of any age."""
    return None if args.metric_for_best_model or (args.save_total_limit or 0) <= 0 else int(args.save_total_limit)


def start(data: TrainingData, args: TrainingArguments, resume: str | Path | bool | None) -> tuple[str | None, int]:
    """Put the data where `resume_from_checkpoint` says. Gives that checkpoint, if there is one, and its step."""
    candidates = _finished_checkpoints(Path(args.output_dir)) if resume is True else [Path(resume)] if resume else []
    refusals = []
    for folder in candidates:
        state = _trainer_state(folder)
        try:
            position = state["stateful_callbacks"].get(QueueState.__name__, {"args": {}})["args"].get("position")
            data.start(position, f"{folder} holds no position in the queue, so resume from a checkpoint of that job")
        except InvalidArgument as error:  # Such as one that the job has since gone back from.
            refusals.append(error)
            continue
        if refusals:
            _log.warning("resuming from %s, since the queue refused a later checkpoint: %s", folder, refusals[0])
        # Each process writes this file when it gets there, and Trainer can do without it but not with half of it.
        if not zipfile.is_zipfile(random_state := folder / f"rng_state_{args.process_index}.pth"):
            random_state.unlink(missing_ok=True)
        return str(folder), state["global_step"]
    if refusals:
        raise refusals[0]
    cause = f"{args.output_dir} has no whole checkpoint" if resume else "train() was not told to resume"
    data.start(None, f"{cause}: use that job's output_dir, and resume_from_checkpoint=True")
    return None, 0


def _finished_checkpoints(output: Path) -> list[Path]:
    """The latest first. Trainer writes its state last, so a checkpoint that a kill cut short has none, or half."""
    finished = {}
    for folder in output.glob("checkpoint-*"):
        if numbered := re.fullmatch(r"checkpoint-(\d+)", folder.name):
            try:
                _trainer_state(folder)
                finished[int(numbered[1])] = folder
            except (FileNotFoundError, json.JSONDecodeError):
                _log.warning("%s was not saved to its end, and is passed over", folder)
    return [finished[step] for step in sorted(finished, reverse=True)]


def _trainer_state(folder: Path) -> Any:
    return json.loads((folder / TRAINER_STATE_NAME).read_bytes())
