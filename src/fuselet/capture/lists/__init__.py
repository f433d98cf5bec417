"""The parts of `foreach`: its arguments, the recipe that one item's trace becomes, and a call's route."""
