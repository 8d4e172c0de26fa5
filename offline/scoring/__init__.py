"""Turn batches into tables of results, on this machine or on a Ray cluster."""
