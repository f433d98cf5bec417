"""The Python that a traced function runs: what it reads, and the guards that tell when that has changed."""
