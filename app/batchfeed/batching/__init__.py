"""Pure functions that cut records into steps and collate them into batches."""
