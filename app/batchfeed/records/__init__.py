"""Records on their way through a queue, and the batches they become."""
