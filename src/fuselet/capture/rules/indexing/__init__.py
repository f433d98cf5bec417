"""Rules for the ops that index by tensors."""
