"""What becomes of one torch call in a trace: an answer, graph nodes, or a call of torch on real tensors."""
