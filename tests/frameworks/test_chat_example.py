"""The chat example's programs, on a tiny model and a tokenizer that is learnt from the sample."""

import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import pytest

from tests.support.frameworks import needs_frameworks, run

pytestmark = [needs_frameworks, pytest.mark.timeout(300)]

EXAMPLES = Path(__file__).parents[2] / "examples"
CHATS = EXAMPLES / "chats.jsonl"


def make_model():
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    from tests.support.language_models import tiny_gpt2

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(CHATS)], vocab_size=500, special_tokens=["<end>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained("tiny")
    tiny_gpt2(vocab_size=500, max_position_embeddings=128).save_pretrained("tiny")


def program(url, name, *arguments):
    import os

    del os.environ["ACCELERATE_USE_CPU"]  # torchrun does not set it.
    os.environ["BATCHFEED_URL"], sys.argv = url, [name, *map(str, arguments)]
    sys.path.insert(0, str(EXAMPLES))
    with redirect_stdout(StringIO()) as output:
        try:
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        except SystemExit as error:
            print(error)
    return output.getvalue()


def test_chats_are_tokenised_once_and_fine_tune_a_model(server, client, container, tmp_path):
    def output_of(name, *arguments, processes=1):
        shared = ["--model", "tiny", "--queue", container, "--producers", 2]
        return run(program, server.url, name, *arguments, *shared, folder=tmp_path, processes=processes)[0]

    run(make_model, folder=tmp_path)
    (tmp_path / "cut.jsonl").write_bytes(b"".join(CHATS.read_bytes().splitlines(True)[:21]) + b"{")
    assert "line 22, is not a chat" in output_of("chat_producer.py", "cut.jsonl")
    assert output_of("chat_producer.py", CHATS) == "16 chats to train on, and 4 held out\n"
    assert output_of("chat_producer.py", CHATS, "--index", 1) == "20 chats to train on, and 0 held out\n"
    assert len({tuple(row) for row in client.queue(container).peek(99).rows("input_ids")}) == 36

    output = output_of("chat_trainer.py", "--steps", 20, "--length", 32, processes=2)
    [consumer] = client.queue(container).subscription("fine-tuning").info().consumers
    assert (consumer.spec.world_size, consumer.step) == (2, 20)
    first, _, last = map(float, re.findall(r"'eval_loss': '([\d.]+)'", output))
    assert last < first
    assert "User: How do I keep bread fresh?\nAssistant:" in output
    assert (tmp_path / "chat-model/model.safetensors").exists()
    for name in container, f"{container}-held-out":
        client.queue(name).delete()
