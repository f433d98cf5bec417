"""The embedding's lookup and gradient on a GPU."""
