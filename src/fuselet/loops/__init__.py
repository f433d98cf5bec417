"""What scheduling produces: loop nests, plans, and the order in which they sum."""
