"""Stand-ins for NVIDIA's libraries, under which onnxruntime's real CUDA provider loads with no GPU.

That shows where nodes are placed and what is copied. Kernels do nothing, so it shows no value and
no time, and a size that is computed on the device is garbage. A convolution is placed, and does
not run.
"""
