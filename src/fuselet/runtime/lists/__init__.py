"""Runs list kernels: walks lists of tensors, fills the kernels' table, and launches them."""
