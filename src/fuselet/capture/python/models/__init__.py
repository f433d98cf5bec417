"""What Python's object model and builtins do, written out so that each read on the way can be guarded."""
