"""Putting the parts of a split back together."""
