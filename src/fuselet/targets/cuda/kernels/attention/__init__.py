"""Attention for a few query rows on CUDA."""
