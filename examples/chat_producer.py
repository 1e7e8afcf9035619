"""Tokenises a file of chats into queues. If it is killed, running it again goes on where it stopped."""

import argparse
import json
from pathlib import Path

from chat_data import open_queues, prompt_for
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from batchfeed.errors import BatchfeedError

HELD_OUT_EVERY = 10


def tokenise(messages: list[dict[str, str]], tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """The model learns only the assistant's words, and where they end."""
    input_ids, labels = [], []
    for message in messages:
        is_reply = message["role"] == "assistant"
        prompt = tokenizer.encode(prompt_for(message["role"]), add_special_tokens=False)
        words = tokenizer.encode(" " + message["content"], add_special_tokens=False, split_special_tokens=True)
        words += [tokenizer.eos_token_id] if is_reply else tokenizer.encode("\n", add_special_tokens=False)
        input_ids += prompt + words
        labels += [-100] * len(prompt) + (words if is_reply else [-100] * len(words))
    return {"input_ids": input_ids, "labels": labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chats", type=Path, help='JSON Lines, each {"messages": [{"role": ..., "content": ...}, ...]}')
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder, for its tokenizer")
    parser.add_argument("--queue", default="chats")
    parser.add_argument("--producers", type=int, default=1, help="how many share the file")
    parser.add_argument("--index", type=int, default=0, help="which of them this is")
    arguments = parser.parse_args()
    if not 0 <= arguments.index < arguments.producers:
        parser.error("--index must be from 0 to one less than --producers")

    tokenizer, name = AutoTokenizer.from_pretrained(arguments.model), f"chats-{arguments.index}"
    queue, held_out_queue = open_queues(arguments.queue, arguments.producers)
    with (
        arguments.chats.open("rb") as lines,
        queue.writer(producer=name) as train,
        held_out_queue.writer(producer=name) as held_out,
    ):
        already_sent = {train: train.offset, held_out: held_out.offset}
        for number, line in enumerate(lines, 1):
            if number % arguments.producers != arguments.index or not line.strip():
                continue
            writer = train if number % HELD_OUT_EVERY else held_out
            if already_sent[writer]:
                already_sent[writer] -= 1
                continue
            try:
                writer.put(tokenise(json.loads(line)["messages"], tokenizer))
            except (ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"{arguments.chats}, line {number}, is not a chat: {error!r}") from None
    print(f"{train.offset} chats to train on, and {held_out.offset} held out")


if __name__ == "__main__":
    try:
        main()
    except (BatchfeedError, OSError) as error:
        raise SystemExit(error) from None
