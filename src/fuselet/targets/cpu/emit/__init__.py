"""What the CPU's kernels are built from: loops, vector accesses and accumulators."""
