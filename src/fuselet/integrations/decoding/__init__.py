"""Decoding with a transformers model, each token's forward as one executable."""
