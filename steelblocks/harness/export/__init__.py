"""A trained detector in a file to hand on, checked against the original."""
