"""Products of a few rows with a matrix, on CUDA."""
