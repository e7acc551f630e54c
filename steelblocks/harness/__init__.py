"""Data, loss, training, metrics, checkpoints and export. Needs the `train` or `export` extra."""
