"""Everything that reads and runs a bundle. Nothing here imports torch."""
