"""Hold the finished graphs to the original, through the runtime that will serve them."""
