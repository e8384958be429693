"""Which nodes to run twice (rematerialisation)."""
