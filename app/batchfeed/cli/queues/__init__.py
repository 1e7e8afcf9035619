"""The commands that make, show, fill and drain queues."""
