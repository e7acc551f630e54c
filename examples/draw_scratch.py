"""Draws a 200×200 grey picture of scratched steel, for `steelblocks predict`: python draw_scratch.py scratch.png"""

import sys

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

SIDE = 200
TOP, BOTTOM, MIDDLE = 20, 185, 120  # the scratch's ends, and the column that it leans across


def draw_scratch() -> Image.Image:
    generator = np.random.default_rng(0)

    def noise(height: float, width: float) -> np.ndarray:
        """Of deviation 1, with features of about this size."""
        values = gaussian_filter(generator.standard_normal((SIDE, SIDE)), (height, width))
        return (values - values.mean()) / values.std()

    y, x = np.mgrid[:SIDE, :SIDE]
    steel = 80 + 0.08 * x + 2 * noise(30, 30) + 1.2 * noise(25, 1.5) + 1.5 * noise(0.6, 0.6)  # light, rolling, grain
    across = np.exp(-(((x - MIDDLE - 0.03 * (y - SIDE / 2)) / 2.5) ** 2))
    along = np.clip(np.minimum(y - TOP, BOTTOM - y) / 15, 0, 1)
    scratch = across * along * (95 + 18 * noise(4, 1))
    return Image.fromarray((steel + scratch).clip(0, 255).astype(np.uint8))


if __name__ == "__main__":
    draw_scratch().save(sys.argv[1])
