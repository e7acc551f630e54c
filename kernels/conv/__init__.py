"""Convolution for inference, with its bias, activation and skip."""
