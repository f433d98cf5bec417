"""Weights that stay packed: their layout, and the products and lookups that read them."""
