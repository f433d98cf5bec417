"""The bridge from regions to autograd."""
