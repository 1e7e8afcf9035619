"""The commands that read files: `load` and `inspect`."""
