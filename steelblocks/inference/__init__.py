"""`deploy`: one pipeline for every model and device. It captures a graph of operators, rewrites it, and replays it."""
