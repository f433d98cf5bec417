"""How a trace represents a tensor: its graph value and views, its proxy, and its real memory."""
