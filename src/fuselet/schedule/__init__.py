"""From a graph to kernels, each a list of loop nests."""
