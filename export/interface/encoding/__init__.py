"""A fitted scikit-learn transformer, as a description that a bundle can hold."""
