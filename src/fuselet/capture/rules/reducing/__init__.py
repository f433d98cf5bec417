"""Rules for reductions, and for the norms that are made of them."""
