"""Loops and vector code for x86-64 and AArch64."""
