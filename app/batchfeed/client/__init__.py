"""The Python API, written once over a backend."""
