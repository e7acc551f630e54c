"""One module for each operation: its argument checks, its PyTorch reference and its registration."""
