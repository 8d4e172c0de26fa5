"""HTTP itself: connections, access, and bodies."""
