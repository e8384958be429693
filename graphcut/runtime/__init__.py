"""Everything that runs a model. onnxruntime is imported in a child process only."""
