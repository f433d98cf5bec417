"""The CPU's kernels, one file or folder for each kind of loop nest."""
