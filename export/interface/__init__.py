"""What goes into a model and comes out: specs, columns, scalers, transforms and outputs."""
