"""What onnxruntime sessions show of a model: types, sizes, fusions, peaks and times."""
