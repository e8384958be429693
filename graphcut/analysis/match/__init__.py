"""Pairing the nodes and tensors of two models, whatever they are called."""
