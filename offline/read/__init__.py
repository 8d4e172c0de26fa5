"""Read each file format as tables of named columns."""
