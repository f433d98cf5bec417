"""Scatters on CUDA."""
