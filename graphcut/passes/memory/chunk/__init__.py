"""Rewriting regions of a graph as loops over slices."""
