"""The compiler's data: dtypes, symbolic sizes, the op table and the graph."""
