"""Parquet and Arrow files, and Arrow arrays as columns of records."""
