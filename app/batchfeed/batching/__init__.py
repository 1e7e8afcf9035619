"""Pure functions that cut records into steps and finish them as batches."""
