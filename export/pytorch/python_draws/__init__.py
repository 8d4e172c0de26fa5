"""See draws made outside torch, and find by experiment whether they matter."""
