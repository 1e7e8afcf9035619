"""Tokenises a labelled CSV of sentences into a queue. If it is killed, running it again goes on where it stopped."""

import argparse
from pathlib import Path

from text_data import open_queue, read_labelled, tokenise

from batchfeed.errors import BatchfeedError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="with the columns text and label (or sentence and category)")
    parser.add_argument("--queue", default="sentences")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--producers", type=int, default=1, help="how many share the file")
    parser.add_argument("--index", type=int, default=0, help="which of them this is")
    arguments = parser.parse_args()
    if not 0 <= arguments.index < arguments.producers:
        parser.error("--index must be from 0 to one less than --producers")

    rows = read_labelled(arguments.csv)[arguments.index :: arguments.producers]
    records = [{"tokens": tokenise(text), "label": label} for text, label in rows]
    # The queue counts its producers, and closes when all have left this block without an exception.
    with open_queue(arguments.queue, arguments.producers).writer(producer=f"csv-{arguments.index}") as writer:
        start = writer.offset
        for position in range(start, arguments.epochs * len(records)):
            writer.put(records[position % len(records)])
    print(f"sent {writer.offset - start} records to {arguments.queue!r}, which already had {start}")


if __name__ == "__main__":
    try:
        main()
    except BatchfeedError as error:
        raise SystemExit(error) from None
