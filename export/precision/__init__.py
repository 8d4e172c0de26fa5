"""Lower a verified bundle to fp16 or int8, and check that it still agrees."""
