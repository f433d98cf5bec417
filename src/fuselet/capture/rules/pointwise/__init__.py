"""Rules for elementwise functions."""
