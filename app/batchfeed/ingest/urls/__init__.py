"""Files that are named by URLs, read through fsspec."""
