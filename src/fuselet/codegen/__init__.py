"""The typed LLVM IR builder, and the elementwise code that every target shares."""
