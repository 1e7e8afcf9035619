"""Readers and sources: files that feed queues."""
