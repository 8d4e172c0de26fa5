"""Match a table's columns to a model's inputs, and run it in batches."""
