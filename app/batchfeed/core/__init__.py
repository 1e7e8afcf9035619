"""A queue's rules. Synchronous, free of I/O, and told the time."""
