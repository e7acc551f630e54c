"""A training run: its settings, batches, loss, step and folder."""
