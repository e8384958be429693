"""Choosing parts, cutting them out, and building their parent."""
