"""Follows the Python that a traced function runs, and guards the state that it reads."""
