"""Parquet, and Arrow arrays as columns of records."""
