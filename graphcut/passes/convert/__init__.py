"""`convert`: another opset, other ops or a smaller type."""
