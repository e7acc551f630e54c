"""Adapters for other frameworks. Each imports its framework, and nothing else in steelblocks imports an adapter."""
