"""Changes to what a model takes and returns, and repairs to its file."""
