"""A batch as the arguments of a causal language model that follows the conventions of Transformers."""

from typing import Any

import torch
from torch.nn.functional import pad

# The label that PyTorch's and Transformers' losses pass over.
IGNORED_LABEL = -100


def causal_lm_inputs(
    tokens: torch.Tensor, labels: torch.Tensor, segments: torch.Tensor, *, is_packed: bool, flash_attention: bool
) -> dict[str, Any]:
    """`segments` is 0 for padding. Elsewhere it tells the records of a row apart."""
    if not tokens.shape[1]:  # Fillers have no length, but a model needs one position.
        tokens, labels, segments = (pad(each, (0, 1)) for each in (tokens, labels, segments))
    is_padding = segments == 0
    starts = pad(segments.diff() != 0, (1, 0), value=True)
    columns = torch.arange(tokens.shape[1], device=tokens.device)
    positions = columns - (columns * starts).cummax(dim=1).values
    # The model predicts each label from the position before it, which for a record's first is another's, or padding.
    labels = labels.long().masked_fill(is_padding | starts, IGNORED_LABEL)
    inputs = {
        "input_ids": tokens.long().masked_fill(is_padding, 0),
        "labels": labels,
        "position_ids": positions.masked_fill(is_padding, 0),
        # With a cache or an attention mask, Transformers does not look for the records' bounds in the positions.
        "use_cache": False,
        # The loss is divided by this. Without it, a batch with no label would have a loss of 0 / 0.
        "num_items_in_batch": (labels != IGNORED_LABEL).sum().clamp(min=1),
    }
    if not is_packed:
        # A filler attends to itself, as some attention kernels give NaN for a row that attends to nothing.
        return inputs | {"attention_mask": (~is_padding | is_padding.all(dim=1, keepdim=True)).long()}
    return inputs | _sequence_bounds(starts) if flash_attention else inputs


def _sequence_bounds(starts: torch.Tensor) -> dict[str, Any]:
    """Flash attention reads the rows end to end, padding included, so each row's padding is a sequence too."""
    bounds = pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    longest = int(bounds.diff().max())
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
