"""The cases that `steelblocks bench` and the benchmarks time, and how a case is checked, timed and weighed."""
