"""Which node goes into which part."""
