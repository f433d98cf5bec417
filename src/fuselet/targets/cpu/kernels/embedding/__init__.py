"""The embedding's lookup and gradient on the CPU."""
