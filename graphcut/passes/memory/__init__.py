"""Lowering memory: one search, and the methods that it draws on."""
