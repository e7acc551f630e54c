"""Augmentation: mosaic, scale and shift, colour, flips, mixup. Boxes are N×5 rows of x1, y1, x2, y2 and the label."""

from collections.abc import Sequence

import cv2
import numpy as np

from steelblocks.harness.data.images import alike, fill_value
from steelblocks.harness.scaling import Size
from steelblocks.harness.training.camera import degrade, draw_clean_steel
from steelblocks.harness.training.recipe import Recipe

Labelled = tuple[np.ndarray, np.ndarray]


def mosaic(tiles: Sequence[Labelled], size: Size, rng: np.random.Generator) -> Labelled:
    """Four images that meet corner to corner, at a random point of a canvas twice `size` a side."""
    images = alike([image for image, _ in tiles])
    whole = 2 * size[0], 2 * size[1]
    canvas = np.full((*whole[::-1], *images[0].shape[2:]), fill_value(images[0]), images[0].dtype)
    x, y = (int(rng.integers(side // 2, 3 * side // 2, endpoint=True)) for side in size)
    moved = []
    for corner, (image, (_, boxes)) in enumerate(zip(images, tiles, strict=True)):
        height, width = image.shape[:2]
        left, top = x if corner % 2 else x - width, y if corner // 2 else y - height
        window = canvas[max(top, 0) : top + height, max(left, 0) : left + width]
        window[:] = image[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
        moved.append(boxes + np.array([left, top, left, top, 0], np.float32))
    return canvas, clip_boxes(np.concatenate(moved), whole, least_share=0)


def scale_and_shift(
    image: np.ndarray, boxes: np.ndarray, size: Size, recipe: Recipe, rng: np.random.Generator
) -> Labelled:
    """Scales about the image's centre, and puts that near the middle of a picture of this size."""
    height, width = image.shape[:2]
    scale = 1 + rng.uniform(-recipe.scale, recipe.scale)
    middle = np.array(size) * (0.5 + rng.uniform(-recipe.translate, recipe.translate, 2))
    x, y = middle - (scale * width / 2, scale * height / 2)
    if recipe.image_scale:  # a window has been zoomed already, and a second blur would make it unlike the frames
        x, y = round(x), round(y)
    centring = (scale - 1) / 2  # OpenCV counts from the centre of the first pixel, and boxes from its corner
    matrix = np.array([[scale, 0, x + centring], [0, scale, y + centring]])
    image = cv2.warpAffine(image, matrix, size, borderValue=(fill_value(image),) * 3)
    boxes = (boxes * (scale, scale, scale, scale, 1) + (x, y, x, y, 0)).astype(np.float32)
    return image, clip_boxes(boxes, size, least_share=0.1)


def clip_boxes(boxes: np.ndarray, size: Size, least_share: float) -> np.ndarray:
    """Drops a box only for what the cut did to it. One that is thin by nature, as a scratch is, stays."""
    before = boxes[:, 2:4] - boxes[:, :2]
    boxes[:, :4] = boxes[:, :4].clip(0, (*size, *size))
    after = boxes[:, 2:4] - boxes[:, :2]
    sliver = ((after <= 2) & (after < before / 2)).any(1)
    return boxes[(after.prod(1) > least_share * before.prod(1)) & ~sliver]


def jitter_colour(image: np.ndarray, recipe: Recipe, rng: np.random.Generator) -> np.ndarray:
    turn, saturation, brightness = rng.uniform(-1, 1, 3) * (recipe.hue, recipe.saturation, recipe.brightness)
    if image.ndim == 2:
        return cv2.addWeighted(image, 1 + brightness, image, 0, 0)
    white = np.iinfo(image.dtype).max
    hue, colour, value = cv2.split(cv2.cvtColor(image.astype(np.float32), cv2.COLOR_RGB2HSV))
    planes = [
        hue + float(360 * (turn % 1)),  # OpenCV wraps it
        np.minimum(colour * float(1 + saturation), 1),
        np.minimum(value * float(1 + brightness), white),
    ]
    return (cv2.cvtColor(cv2.merge(planes), cv2.COLOR_HSV2RGB) + 0.5).astype(image.dtype)


def _through_camera(tile: Labelled, recipe: Recipe, rng: np.random.Generator) -> Labelled:
    image, boxes = tile
    if rng.random() < recipe.backgrounds:
        return draw_clean_steel(image, rng), boxes[:0]
    return (degrade(image, rng), boxes) if rng.random() < recipe.degrade else tile


def augment(tiles: Sequence[Labelled], size: Size, recipe: Recipe, rng: np.random.Generator) -> Labelled:
    """One training picture, of `size` unless it is transposed, from one tile or four. The tiles are not changed."""
    if recipe.backgrounds or recipe.degrade:
        tiles = [_through_camera(tile, recipe, rng) for tile in tiles]
    image, boxes = tiles[0] if len(tiles) == 1 else mosaic(tiles, size, rng)
    image, boxes = scale_and_shift(image, boxes, size, recipe, rng)
    image = jitter_colour(image, recipe, rng)
    if rng.random() < recipe.flip:
        image = cv2.flip(image, 1)
        boxes[:, [0, 2]] = size[0] - boxes[:, [2, 0]]
    if rng.random() < recipe.flip_vertical:
        image = cv2.flip(image, 0)
        boxes[:, [1, 3]] = size[1] - boxes[:, [3, 1]]
    if rng.random() < recipe.transpose:
        image, boxes = cv2.transpose(image), boxes[:, [1, 0, 3, 2, 4]]
    return image, boxes


def mix(first: Labelled, second: Labelled, rng: np.random.Generator) -> Labelled:
    """Two pictures laid over each other at about half strength, with the boxes of both."""
    share, (under, over) = rng.beta(32, 32), alike([first[0], second[0]])
    return cv2.addWeighted(under, share, over, 1 - share, 0), np.concatenate([first[1], second[1]])
