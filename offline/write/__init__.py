"""Write tables of results in each file format."""
