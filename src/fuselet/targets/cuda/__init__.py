"""Kernels for NVIDIA GPUs, as PTX that the driver compiles."""
