"""The one way from pictures to defects, for programs, for `predict` and `eval`, and for validation."""

import ctypes
import math
import os
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, overload

import cv2
import numpy as np
import torch
from torch import nn

from steelblocks.harness.checkpoint import Checkpoint, read_checkpoint
from steelblocks.harness.data.decoder import read_picture
from steelblocks.harness.data.images import as_picture, fit, pad, rescale, stack, to_input
from steelblocks.harness.detect import LEAST_SCORE, Detections, join_bands, refine, suppress
from steelblocks.harness.scaling import MAX_SCALE, MIN_SCALE, Size, Span, bands, doubt_about, padded
from steelblocks.harness.training import processes
from steelblocks.harness.training.recipe import check_number
from steelblocks.inference.deploy import deploy

Source = str | os.PathLike[str] | np.ndarray
Scale = float | Literal["fit"] | None

STAGES = ("read", "resize", "model", "boxes")
BATCH_PIXELS = {"cpu": 640**2, "cuda": 32 * 640**2}  # on a CPU, maps that outgrow the cache cost more than batches save
FEW_PIXELS = 8 * 640**2  # which a CPU finishes sooner without deploying the model


@dataclass
class Prediction:
    """`detections` is None if the picture could not be read, and `error` then says why. An array has no `path`.

    `pixel_max` was taken as white. It is `guessed` if neither the file nor the checkpoint gave it.
    `size` is its width and height. `doubt` says why the scale that it was run at may be wrong.
    """

    path: Path | None
    detections: Detections | None = None
    error: str = ""
    pixel_max: int = 255
    guessed: bool = False
    size: Size = (0, 0)
    doubt: str = ""


class _Band(NamedTuple):
    """A picture or a part of one, resized and padded. A box times `gain`, plus `offset`, is in the picture's pixels."""

    pixels: np.ndarray
    gain: tuple[float, ...]
    offset: tuple[float, ...]
    least: tuple[int, ...]
    most: tuple[int, ...]


@dataclass
class _Job:
    prediction: Prediction
    columns: Sequence[Span] = ()
    rows: Sequence[Span] = ()
    bands: Iterable[_Band] = ()  # row by row
    found: list[Detections] = field(default_factory=list)

    @property
    def band_count(self) -> int:
        return len(self.columns) * len(self.rows)


def _release_freed_memory() -> None:
    """glibc cannot reuse all that a band's maps leave behind, so a strip would otherwise take more with each band."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Predictor:
    """Finds defects in pictures of any size. Build it once, and call it from any number of threads.

    Args:
        weights: A checkpoint, its file, or the name of a shipped one.
        model: The module to load the file into, if it was trained as a module of your own.
        conf: The score to pass, in place of the checkpoint's thresholds.
        scale: Model pixels for each of a picture's, or "fit" to fit each into the square. By default, as in training.
        precision: "fp32", which is fp16 on a GPU; or "bf16" or "int8" on the CPU.
        device: By default, a GPU if there is one.
        white_level: The sensor's largest value in 16-bit pictures, in place of the checkpoint's: 4095 for 12 bits.
        nms_iou: In place of the checkpoint's.
        scoring: Keeps every class that scores over 0.001, as mAP needs.
        count: How many pictures will come, if that is known. A few are done sooner without deploying the model.

    Attributes:
        classes: The names that `labels` index.
        seconds: The time so far in each of `STAGES`, over all threads.
    """

    def __init__(
        self,
        weights: str | os.PathLike[str] | Checkpoint = "neu-det",
        *,
        model: nn.Module | None = None,
        conf: float | None = None,
        scale: Scale = None,
        precision: str | None = "fp32",
        device: str | torch.device | None = None,
        white_level: int | None = None,
        nms_iou: float | None = None,
        scoring: bool = False,
        count: float = math.inf,
    ) -> None:
        for name, value, kind, least, most in (
            ("conf", conf, float, 0, 1),
            ("scale", None if scale == "fit" else scale, float, MIN_SCALE, MAX_SCALE),
            ("white_level", white_level, int, 256, 65535),
            ("nms_iou", nms_iou, float, 0, 1),
        ):
            if value is not None:
                check_number(name, value.item() if isinstance(value, np.generic) else value, kind, least, most)
        if isinstance(weights, Checkpoint) and model is not None:
            raise ValueError("a Checkpoint holds its model, so `model` is only for a file")
        checkpoint = weights if isinstance(weights, Checkpoint) else read_checkpoint(weights, model=model)
        self.checkpoint = replace(
            checkpoint,
            pixel_max=int(white_level or checkpoint.pixel_max),
            nms_iou=checkpoint.nms_iou if nms_iou is None else float(nms_iou),
        )
        self.classes, self.seconds = checkpoint.classes, dict.fromkeys(STAGES, 0.0)
        self.device = device if isinstance(device, torch.device) else processes.choose_device(device)
        self._scale, self._precision = scale, precision or "fp32"
        # With a threshold each, the class that scores best at a point need not be the one that passes.
        self._every_class = scoring or (conf is None and checkpoint.thresholds is not None)
        self._threshold: float | np.ndarray = LEAST_SCORE if scoring else checkpoint.thresholds_or(conf)[0]
        if self._every_class and not scoring:
            self._threshold = np.array(checkpoint.thresholds, np.float32)[:, None]
        model = checkpoint.model.to(self.device)
        is_brief = (self.device.type, self._precision) == ("cpu", "fp32") and not any(
            m.training for m in model.modules()
        )
        self._undeployed_pixels = FEW_PIXELS if is_brief and count * checkpoint.image_size**2 <= FEW_PIXELS else 0
        self._deployed = None if self._undeployed_pixels else self._deploy()

    def _deploy(self) -> nn.Module:
        calibration = self.checkpoint.calibration() if self._precision == "int8" else None
        return deploy(self.checkpoint.model, precision=self._precision, calibration=calibration)

    @overload
    def __call__(self, pictures: Source) -> Detections: ...
    @overload
    def __call__(self, pictures: list[Any] | tuple[Source, ...]) -> list[Detections]: ...
    def __call__(self, pictures: Source | Iterable[Source]) -> Detections | list[Detections]:
        """Takes a path, an array of H×W or H×W×3 (RGB) in uint8 or uint16, or a list of them.

        Raises ValueError for a picture that cannot be read, so that none is ever taken for clean.
        """
        is_one = isinstance(pictures, str | os.PathLike | np.ndarray) or not isinstance(pictures, Iterable)
        found = list[Detections]()
        for result in self.stream([pictures] if is_one else list(pictures)):  # type: ignore[arg-type, list-item]
            if result.detections is None:
                raise ValueError(f"{result.path or f'picture {len(found)}'}: {result.error}")
            if result.guessed:
                advice = "`white_level` names the sensor's, so that a dim frame is not taken for a shallower one"
                warnings.warn(f"{result.pixel_max} is taken as white; {advice}", stacklevel=2)
            if result.doubt:
                warnings.warn(result.doubt, stacklevel=2)
            found.append(result.detections)
        return found[0] if is_one else found

    def stream(self, sources: Sequence[Source]) -> Iterator[Prediction]:
        """One for each, in order, whether or not it can be read. Bands of one shape go through the model together."""
        waiting, batch, full_shape = deque[_Job](), list[tuple[_Job, _Band]](), None
        for job in self._jobs(sources):
            waiting.append(job)
            for band in job.bands:
                if batch and band.pixels.shape[:2] != batch[0][1].pixels.shape[:2]:
                    self._detect(batch, len(batch))
                batch.append((job, band))
                if len(batch) == self._batch_size(band):
                    full_shape = band.pixels.shape[:2]
                    self._detect(batch, len(batch))
                if job.band_count > 1:
                    _release_freed_memory()
            yield from self._finished(waiting)
        if batch:  # filled up if that saves the model a plan for another shape
            is_filled = self._deployed is not None and batch[0][1].pixels.shape[:2] == full_shape
            self._detect(batch, self._batch_size(batch[0][1]) if is_filled else len(batch))
        yield from self._finished(waiting)

    def _batch_size(self, band: _Band) -> int:
        return max(1, BATCH_PIXELS.get(self.device.type, 0) // math.prod(band.pixels.shape[:2]))

    def _count(self, stage: str, began: float) -> float:
        now = time.perf_counter()
        self.seconds[stage] += now - began
        return now

    def _jobs(self, sources: Sequence[Source]) -> Iterator[_Job]:
        """Files are read ahead while the model works, unless they turn out so large that they are cut into bands."""
        if len(sources) == 1 or all(isinstance(source, np.ndarray) for source in sources):
            yield from map(self._prepare, sources)
            return
        coming, ahead, threads = deque[Future[_Job]](), 0, min(8, torch.get_num_threads())
        with ThreadPoolExecutor(threads) as pool:
            for source in sources:
                coming.append(pool.submit(self._prepare, source))
                while len(coming) > ahead:
                    job = coming.popleft().result()
                    ahead = 2 * threads if job.band_count == 1 else 0
                    yield job
            yield from (future.result() for future in coming)

    def _prepare(self, source: Source) -> _Job:
        if not isinstance(source, str | os.PathLike | np.ndarray):
            raise TypeError(f"expected a path or a NumPy array, got a {type(source).__name__}")
        began, checkpoint = time.perf_counter(), self.checkpoint
        path = None if isinstance(source, np.ndarray) else Path(source)
        try:
            picture = as_picture(source) if isinstance(source, np.ndarray) else read_picture(Path(source))
            white, (height, width) = picture.white_level(checkpoint.pixel_max), picture.pixels.shape[:2]
            self._count("read", began)
            scale = None if self._scale == "fit" else self._scale or checkpoint.scale_for(width, height)
            whole = [(0, width)], [(0, height)]
            columns, rows = bands((width, height), scale, checkpoint.image_size) if scale else whole
            cut = (self._band(picture.pixels, x, y, scale, white) for y in rows for x in columns)
            ready = list(cut) if (columns, rows) == whole else cut
        except ValueError as error:
            return _Job(Prediction(path, error=str(error)))
        except (MemoryError, cv2.error):
            return _Job(Prediction(path, error="there is not enough memory for it"))
        guessed = not picture.stated_white and white != checkpoint.pixel_max
        doubt = "" if self._scale or checkpoint.scale else doubt_about((width, height), checkpoint.image_size)
        return _Job(Prediction(path, None, "", white, guessed, (width, height), doubt), columns, rows, ready)

    def _band(self, pixels: np.ndarray, columns: Span, rows: Span, scale: float | None, white: int) -> _Band:
        began, size, channels = time.perf_counter(), self.checkpoint.image_size, self.checkpoint.in_channels
        (x1, x2), (y1, y2) = columns, rows
        part = pixels[y1:y2, x1:x2]
        resized = rescale(part, scale, channels, white) if scale else fit(part, size, channels, white)
        height, width = resized.shape[:2]
        canvas, left, top = pad(resized, padded(width), padded(height)) if scale else pad(resized, size)
        across, down = (x2 - x1) / width, (y2 - y1) / height
        self._count("resize", began)
        return _Band(canvas, (across, down) * 2, (x1 - left * across, y1 - top * down) * 2, (x1, y1) * 2, (x2, y2) * 2)

    @torch.no_grad()
    def _detect(self, batch: list[tuple[_Job, _Band]], size: int) -> None:
        """Empties the batch, and leaves each band's detections with its job."""
        began, canvases = time.perf_counter(), [band.pixels for _, band in batch]
        images = to_input(
            stack(canvases + canvases[-1:] * (size - len(batch))), self.checkpoint.in_channels, self.device
        )
        began = self._count("resize", began)
        if self._deployed is None and self._undeployed_pixels <= 0:
            self._deployed = self._deploy()
        self._undeployed_pixels -= size * math.prod(images.shape[2:])
        outputs = (self.checkpoint.model if self._deployed is None else self._deployed)(images)
        if not isinstance(outputs, torch.Tensor) or outputs.shape[:-1] != (size, 4 + len(self.classes)):
            got = tuple(outputs.shape) if isinstance(outputs, torch.Tensor) else type(outputs).__name__
            raise ValueError(f"a detector in evaluation mode gives N×{4 + len(self.classes)}×points, got {got}")
        outputs = outputs.float().cpu().numpy()
        began = self._count("model", began)
        if not np.isfinite(outputs).all():
            raise FloatingPointError("the model's output is not finite, so its weights have diverged or are damaged")
        for output, (job, band) in zip(outputs, batch, strict=False):
            found = suppress(output, self._threshold, self.checkpoint.nms_iou, self._every_class)
            if max(band.pixels.shape[:2]) > self.checkpoint.image_size:  # where no edge of a crop bounds a defect
                refine(found, output)
            found.boxes = np.minimum(np.maximum(found.boxes * band.gain + band.offset, band.least), band.most)
            job.found.append(found.take((found.boxes[:, 2:] > found.boxes[:, :2]).all(1)))
        batch.clear()
        self._count("boxes", began)

    def _finished(self, waiting: deque[_Job]) -> Iterator[Prediction]:
        while waiting and len(waiting[0].found) == waiting[0].band_count:
            began, job = time.perf_counter(), waiting.popleft()
            if step := len(job.columns):
                rows = [join_bands(job.found[at : at + step], job.columns, 0) for at in range(0, len(job.found), step)]
                job.prediction.detections = join_bands(rows, job.rows, 1)
            self._count("boxes", began)
            yield job.prediction
