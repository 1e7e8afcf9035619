"""Formats that are read with Arrow."""
