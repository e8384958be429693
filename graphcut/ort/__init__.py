"""onnxruntime's providers and sessions. It is imported in a child process only."""
