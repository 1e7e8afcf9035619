"""Records and batches as safetensors and as JSON."""
