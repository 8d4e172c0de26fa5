"""A worker's models, and how requests are admitted, merged and scheduled on them."""
