"""`load` and `quantize`: models whose weights stay packed."""
