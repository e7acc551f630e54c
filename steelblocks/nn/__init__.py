"""The blocks as modules: parameters and calls to `steelblocks.ops`, with no back-end code."""
