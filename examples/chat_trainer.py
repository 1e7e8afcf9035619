"""Fine-tunes a causal language model on the chats of chat_producer.py. Kill it at any time, and start it again."""

import argparse

import torch
from chat_data import open_queues, prompt_for
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from batchfeed.errors import BatchfeedError
from batchfeed.torch import QueueDataset
from batchfeed.transformers import QueueTrainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--queue", default="chats")
    parser.add_argument("--producers", type=int, default=1, help="how many fill the queue")
    parser.add_argument("--output", default="chat-model")
    parser.add_argument("--steps", type=int, default=30, help="the chats are repeated until then")
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--ask", default="How do I keep bread fresh?")
    arguments = parser.parse_args()

    queue, held_out = open_queues(arguments.queue, arguments.producers)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model)
    packed = {"batch_size": 2, "pack_to": arguments.length, "too_long": "split"}
    args = TrainingArguments(
        arguments.output,
        max_steps=arguments.steps,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
        save_steps=10,
        save_total_limit=1,
        disable_tqdm=True,
        use_cpu=not torch.accelerator.is_available(),  # Without it, Trainer does not see torchrun's CPU processes.
    )
    trainer = QueueTrainer(
        model,
        args,
        train_dataset=QueueDataset(queue, consumer="fine-tuning", **packed),
        eval_dataset=QueueDataset(held_out, **packed),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=True)
    trainer.save_model()

    if trainer.is_world_process_zero():
        prompt = tokenizer(f"{prompt_for('user')} {arguments.ask}\n{prompt_for('assistant')}", return_tensors="pt")
        tokens = model.eval().generate(
            **prompt.to(model.device), max_new_tokens=30, pad_token_id=tokenizer.eos_token_id
        )
        print(tokenizer.decode(tokens[0], skip_special_tokens=True))


if __name__ == "__main__":
    try:
        main()
    except BatchfeedError as error:
        raise SystemExit(error) from None
