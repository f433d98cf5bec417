"""A just-in-time fusion compiler for PyTorch."""
