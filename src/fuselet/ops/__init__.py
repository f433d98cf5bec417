"""The library's public functions, one file an op."""
