"""Find, by running the model, which draws reach its outputs in each mode."""
