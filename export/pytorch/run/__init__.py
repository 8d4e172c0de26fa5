"""Run a private copy of the model eagerly, with noise that we supply."""
