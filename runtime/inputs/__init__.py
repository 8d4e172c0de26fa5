"""From what a caller sends (arrays, tables, images, texts) to a graph's validated arrays."""
