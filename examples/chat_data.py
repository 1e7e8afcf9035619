"""The queues that chat_producer.py fills and chat_trainer.py reads, and how a chat is spelled."""

import batchfeed as bf

COMPONENTS = [bf.Component("input_ids", "int32", [-1]), bf.Component("labels", "int32", [-1], like="input_ids")]


def open_queues(name: str, producers: int) -> tuple[bf.Queue, bf.Queue]:
    """For training and for evaluation. Both keep their records, and close when all their producers are done."""
    client, spec = bf.Client(), {"components": COMPONENTS, "keep": True, "producers": producers}
    return client.create_queue(name, kind="random_shuffle", **spec), client.create_queue(f"{name}-held-out", **spec)


def prompt_for(role: str) -> str:
    return f"{role.capitalize()}:"
