"""What the GPU's kernels are built from: thread indices, memory accesses and block reductions."""
