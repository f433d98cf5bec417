"""One package for each target, with the same file names. `target.py` has the interface."""
