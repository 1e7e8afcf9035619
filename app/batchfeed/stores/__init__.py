"""Where a queue's state lives."""
