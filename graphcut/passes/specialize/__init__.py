"""Narrowing a model to the way that it will be used."""
