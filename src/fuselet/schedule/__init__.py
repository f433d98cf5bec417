"""From a graph to loop nests. `scheduler.py` lists the stages."""
