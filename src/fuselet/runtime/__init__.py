"""What runs compiled kernels: the cache, launch programs and their two interpreters."""
