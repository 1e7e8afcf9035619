"""A queue's rules. They are synchronous, do no I/O, and get the time from their caller."""
