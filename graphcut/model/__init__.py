"""ONNX files: reading, indexing, describing and writing them."""
