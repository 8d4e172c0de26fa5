"""Read the labels that a model is judged against."""
