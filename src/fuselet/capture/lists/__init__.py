"""The parts of `foreach`: its arguments, the plan for one item, and the dispatch of items to plans."""
