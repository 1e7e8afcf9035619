"""Sources: files that a server reads into a queue."""
