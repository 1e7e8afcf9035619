"""A data-parallel text classifier that can be killed at any time, and resumed with any number of processes.

Run it with torchrun. Each record that the producers send is trained on exactly once.
"""

import argparse
import itertools
import os
from pathlib import Path

import torch
import torch.distributed as dist
from text_data import VOCABULARY, open_queue, read_labelled, tokenise
from torch.nn.parallel import DistributedDataParallel

from batchfeed.torch import QueueDataset


class BagOfTokens(torch.nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.weights = torch.nn.Embedding(VOCABULARY, classes, sparse=True)
        torch.nn.init.zeros_(self.weights.weight)

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return (self.weights(tokens.long()) * mask[..., None]).sum(dim=1)


def save(path: Path, checkpoint: dict[str, object]) -> None:
    """Atomically, so that a kill leaves either the old checkpoint or the new."""
    with (draft := path.with_suffix(".draft")).open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path, help="a labelled CSV that has every label; accuracy is measured on it")
    parser.add_argument("--queue", default="sentences")
    parser.add_argument("--producers", type=int, default=1, help="how many feed the queue")
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--every", type=int, default=200, help="steps between checkpoints")
    arguments = parser.parse_args()
    test = read_labelled(arguments.test)
    labels = {label: index for index, label in enumerate(sorted({label for _, label in test}))}

    dist.init_process_group("gloo")
    model = BagOfTokens(len(labels))
    optimiser = torch.optim.SGD(model.parameters(), lr=3.0)
    queue = open_queue(arguments.queue, arguments.producers)
    dataset = QueueDataset(queue, 32, group_by="tokens", consumer="torch", ack="manual", distributed=True)
    trained: list[int] = []  # Kept only to show the promise: the ids of all records in the checkpointed model.
    fresh: list[int] = []

    def checkpoint() -> None:
        everyones: list[list[int]] = [[]] * dist.get_world_size()
        dist.all_gather_object(everyones, fresh)
        trained.extend(itertools.chain(*everyones))
        fresh.clear()
        state = dataset.state_dict()
        if dist.get_rank() == 0:
            save(arguments.checkpoint, {"model": model.state_dict(), "data": state, "trained": trained})
        dist.barrier()  # No rank commits before the checkpoint is safe.
        dataset.commit(state)

    with dataset:
        if arguments.checkpoint.exists():
            saved = torch.load(arguments.checkpoint)
            model.load_state_dict(saved["model"])
            dataset.load_state_dict(saved["data"])
            trained += saved["trained"]
        parallel = DistributedDataParallel(model)
        if not arguments.checkpoint.exists():
            checkpoint()  # So that even a job that dies in its first steps can come back at another size.
        for batch in dataset:
            targets = torch.tensor(
                [labels[label] if real else 0 for label, real in zip(batch["label"], batch.valid, strict=True)]
            )
            losses = torch.nn.functional.cross_entropy(
                parallel(batch["tokens"], batch.mask("tokens")), targets, reduction="none"
            )
            loss = (losses * batch.valid).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            fresh += batch.ids[batch.valid].tolist()
            if (batch.step + 1) % arguments.every == 0:
                checkpoint()
                if dist.get_rank() == 0:
                    print(f"step {batch.step}: loss {loss.item():.3f}, {len(trained)} records", flush=True)
        checkpoint()

    if dist.get_rank() == 0:
        weights = model.weights.weight.detach()
        right = sum(int(weights[tokenise(text)].sum(dim=0).argmax()) == labels[label] for text, label in test)
        print(f"trained on {len(trained)} records; test accuracy {right / len(test):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
