"""Learns to label sentences from a queue's padded batches, with NumPy alone."""

import argparse
from pathlib import Path

import numpy as np
from text_data import VOCABULARY, open_queue, read_labelled, tokenise

from batchfeed.errors import BatchfeedError


class BagOfTokens:
    """Softmax regression on the tokens of a sentence, trained by Adagrad."""

    def __init__(self) -> None:
        self.labels: dict[str, int] = {}
        self._weights = np.zeros((VOCABULARY, 0), np.float32)
        self._squares = np.full(VOCABULARY, 1e-3, np.float32)

    def scores(self, tokens: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return (self._weights[tokens] * mask[..., None]).sum(axis=1)

    def learn(self, tokens: np.ndarray, mask: np.ndarray, labels: np.ndarray) -> float:
        """One step. Gives the accuracy on this batch before it."""
        targets = np.array([self.labels.setdefault(label, len(self.labels)) for label in labels])
        if new_labels := len(self.labels) - self._weights.shape[1]:
            self._weights = np.pad(self._weights, [(0, 0), (0, new_labels)])
        scores = self.scores(tokens, mask)
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(targets)), targets] -= 1
        real, gradients = tokens[mask], errors[mask.nonzero()[0]]
        np.add.at(self._squares, real, (gradients**2).sum(axis=1))
        np.add.at(self._weights, real, -0.5 * gradients / np.sqrt(1 + self._squares[real, None]))
        return float((scores.argmax(axis=1) == targets).mean())

    def predict(self, sentence: str) -> str:
        return list(self.labels)[self._weights[tokenise(sentence)].sum(axis=0).argmax()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queue", default="sentences")
    parser.add_argument("--producers", type=int, default=1, help="how many feed the queue")
    parser.add_argument("--test", type=Path, help="a labelled CSV to measure accuracy on at the end")
    arguments = parser.parse_args()
    test = read_labelled(arguments.test) if arguments.test else []

    model, records = BagOfTokens(), 0
    for batch in open_queue(arguments.queue, arguments.producers).batches(64):
        accuracy = model.learn(batch["tokens"], batch.mask("tokens"), batch["label"])
        records += batch.count
        if batch.step % 200 == 0:
            print(f"step {batch.step}: tokens {batch['tokens'].shape}, batch accuracy {accuracy:.2f}", flush=True)
    print(f"trained on {records} records")
    if test and records:
        print(f"test accuracy {np.mean([model.predict(text) == label for text, label in test]):.4f}")


if __name__ == "__main__":
    try:
        main()
    except BatchfeedError as error:
        raise SystemExit(error) from None
