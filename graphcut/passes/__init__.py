"""Passes: each applies a plan to a model."""
