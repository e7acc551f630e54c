"""Models made ready for inference."""
