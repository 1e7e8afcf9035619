"""Hugging Face's Trainer, fed from queues. Needs the `transformers` extra."""

try:
    import accelerate  # noqa: F401
    import transformers  # noqa: F401
except ImportError as error:
    raise ImportError(f"batchfeed.transformers needs {error.name}: pip install -e '.[transformers]'") from error

from batchfeed.transformers.trainer import QueueTrainer, QueueTrainerMixin

__all__ = ["QueueTrainer", "QueueTrainerMixin"]
