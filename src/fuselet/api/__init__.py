"""The entry points of the compiler: `fuse`, `foreach` and `explain`."""
