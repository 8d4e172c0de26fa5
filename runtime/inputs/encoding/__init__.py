"""Encode raw records as a fitted scikit-learn transformer would, without scikit-learn."""
