"""Taking batches out: streams, their prefetching, and their checkpoints."""
