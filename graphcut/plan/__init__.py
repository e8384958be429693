"""Planners: integers in, a plan out. Nothing here knows about ONNX."""
