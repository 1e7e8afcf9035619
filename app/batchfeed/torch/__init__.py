"""Batches as PyTorch tensors. Needs the `torch` extra."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError("batchfeed.torch needs PyTorch: pip install -e '.[torch]'") from error

from batchfeed.torch.batch import TensorBatch
from batchfeed.torch.dataset import QueueDataset

__all__ = ["QueueDataset", "TensorBatch"]
