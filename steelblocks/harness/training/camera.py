"""What a line's camera does to a picture, and clean steel as it sees it.

Defects get the same faults as the drawn steel does, or a model would learn that a noisy picture is a clean one.
"""

import cv2
import numpy as np

FAULT_SHARE = 0.5  # of degraded pictures that have any one fault


def _log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return float(low * (high / low) ** rng.random())


def _smooth(shape: tuple[int, ...], cells: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """Gaussian values on a grid of `cells`, spread over the picture."""
    return cv2.resize(rng.standard_normal(cells, np.float32), shape[1::-1], interpolation=cv2.INTER_CUBIC)


def _shading(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """The gain of uneven light: a slope, a bright or dark middle, and slow waves."""
    y, x = np.linspace(-1, 1, shape[0])[:, None], np.linspace(-1, 1, shape[1])
    across, down, bow, dome = rng.normal(0, _log_uniform(0.03, 0.3, rng), 4)
    waves = _smooth(shape, (int(rng.integers(1, 4)), int(rng.integers(2, 5))), rng) * _log_uniform(0.005, 0.06, rng)
    return np.maximum(1 + (across * x + bow * x * x / 2) + (down * y + dome * y * y / 2) + waves, 0.1)


def _columns(shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """A line sensor's fixed pattern: an offset for each column, at random or repeating. Rows flicker, less often."""
    is_rows = rng.random() < 0.2
    length = shape[0 if is_rows else 1]
    period = round(_log_uniform(2, 48, rng))
    patterns = [
        _smooth((1, length), (1, max(2, round(length / _log_uniform(1, 4, rng)))), rng)[0],
        rng.standard_normal(length),
        np.resize(rng.standard_normal(period), length),
        np.sin(np.arange(length) * (2 * np.pi / period) + rng.uniform(0, 2 * np.pi)) * 1.4,
    ]
    offsets = patterns[rng.integers(len(patterns))] * _log_uniform(0.003, 0.04, rng)
    return offsets[:, None] if is_rows else offsets[None]


def _blurred(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """By a lens out of focus, or by the strip's motion."""
    if rng.random() < 0.5:
        return cv2.GaussianBlur(values, (0, 0), rng.uniform(0.4, 2))
    length = 2 * int(rng.integers(1, 5)) + 1
    return cv2.blur(values, (1, length) if rng.random() < 0.5 else (length, 1))


def _sharpened(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """By a better lens and harder light, under which the brightest and the darkest marks saturate."""
    detail = values - cv2.GaussianBlur(values, (0, 0), rng.uniform(1, 3))
    middle, gain, (below, above) = float(np.median(values)), _log_uniform(1, 3, rng), rng.uniform(0.1, 0.6, 2).tolist()
    marks = (values - middle + rng.uniform(0, 2) * detail) * gain
    return (middle + marks.clip(-below, above)).clip(0, 1)


def _noise(shape: tuple[int, ...], most: float, rng: np.random.Generator) -> np.ndarray:
    grain = rng.uniform(1, 1.6)  # pictures are resized after the sensor
    cells = max(1, round(shape[0] / grain)), max(1, round(shape[1] / grain))
    return _smooth(shape, cells, rng) * _log_uniform(most / 12, most, rng)


def _filmed(values: np.ndarray, like: np.ndarray, most_noise: float, rng: np.random.Generator) -> np.ndarray:
    """`values` are from 0 to 1. The result has the type of `like`."""
    shape, (shade, blur, sharpen, gamma, columns, noise) = values.shape, rng.random(6) < FAULT_SHARE
    values = np.atleast_3d(_blurred(values, rng) if blur else _sharpened(values, rng) if sharpen else values)
    if shade:
        values = values * _shading(shape, rng).astype(np.float32)[..., None]
    if gamma:
        values = values ** _log_uniform(0.6, 1.6, rng)
    if columns:
        values = values + _columns(shape, rng).astype(np.float32)[..., None]
    if noise:
        values = values + _noise(shape, most_noise, rng)[..., None]
    return (values.clip(0, 1) * np.iinfo(like.dtype).max + 0.5).astype(like.dtype).reshape(shape)


def degrade(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With some of: blur or sharpening, uneven light, another gamma, a pattern of columns and noise."""
    return _filmed(image.astype(np.float32) / np.iinfo(image.dtype).max, image, 0.04, rng)


def draw_clean_steel(like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A grey picture with the size and the type of `like`. Every other one shows the strip's dark edge."""
    height, width = shape = like.shape[:2]
    values = rng.uniform(0.08, 0.92) + _noise(shape, 0.04, rng)
    if rng.random() < 0.5:
        y, x = np.linspace(0, 1, height)[:, None], np.linspace(0, 1, width)
        inwards, along = [(x, y), (1 - x, y), (y, x), (1 - y, x)][rng.choice(4, p=(0.4, 0.4, 0.1, 0.1))]
        edge = rng.uniform(0.02, 0.5) + rng.normal(0, 0.02) * along
        on_strip = 0.5 + 0.5 * np.tanh((inwards - edge) / _log_uniform(0.001, 0.04, rng))
        values = values * (on_strip + (1 - on_strip) * 0.5 * rng.random() ** 2)
    return _filmed(values.clip(0, 1).astype(np.float32), like, 0.08, rng)
