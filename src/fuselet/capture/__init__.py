"""From a Python function to graphs, guards and a launch program."""
