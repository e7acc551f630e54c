"""Data sets as people keep them, read into one form."""

from steelblocks.harness.data.dataset import Dataset, Problem, Sample
from steelblocks.harness.data.reader import read_dataset

__all__ = ["Dataset", "Problem", "Sample", "read_dataset"]
