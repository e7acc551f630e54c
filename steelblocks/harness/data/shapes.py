"""The upright box round a shape, as x1, y1, x2, y2. Angles are in degrees, clockwise on the screen."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from steelblocks.harness.data.annotation import number

Edges = tuple[float, float, float, float]


def around_points(points: Iterable[Sequence[Any]]) -> Edges:
    pairs = [(number(x, "a point's x"), number(y, "a point's y")) for x, y in points]
    if len(set(pairs)) < 2:
        raise ValueError("it marks a single point, which has no box")
    xs, ys = zip(*pairs, strict=True)
    return min(xs), min(ys), max(xs), max(ys)


def around_rectangle(edges: Edges, angle: float, pivot: tuple[float, float] | None = None) -> Edges:
    """Turned about its centre, unless there is another pivot."""
    if not angle % 360:
        return edges
    x1, y1, x2, y2 = edges
    x, y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    corners = [(side - x, end - y) for side in (x1, x2) for end in (y1, y2)]
    return around_points((x + dx * cos - dy * sin, y + dx * sin + dy * cos) for dx, dy in corners)


def around_ellipse(x: float, y: float, x_radius: float, y_radius: float, angle: float = 0) -> Edges:
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    dx, dy = math.hypot(x_radius * cos, y_radius * sin), math.hypot(x_radius * sin, y_radius * cos)
    return x - dx, y - dy, x + dx, y + dy


def around_mask(mask: np.ndarray) -> Edges:
    columns, rows = np.flatnonzero(mask.any(0)).tolist(), np.flatnonzero(mask.any(1)).tolist()
    return (columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if rows else (0, 0, 0, 0)
