"""The Sobel stem."""
