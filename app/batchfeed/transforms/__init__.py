"""Preprocessing and augmentation: building pipelines, running them on records, and fitting their statistics."""
