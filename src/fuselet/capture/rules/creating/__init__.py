"""Rules for new tensors: filled, copied or random."""
