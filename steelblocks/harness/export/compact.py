"""A checkpoint to hand on: half the size, and with nothing of the run that made it."""

import copy
from dataclasses import replace
from pathlib import Path

from steelblocks.harness.checkpoint import Checkpoint, write_checkpoint
from steelblocks.harness.export.agreement import Errors, detector_of, largest_errors
from steelblocks.harness.ranges import StoredRanges

# The boxes that rounding moves most are those of points which see no object.
ALLOWED = Errors(boxes=8, scores=0.02)


def export_compact(checkpoint: Checkpoint, path: Path) -> Errors:
    """Writes the filters in fp16, once the rounded model agrees with the original.

    Biases and BatchNorm's tensors keep their precision: they are small, and a variance can leave fp16's range. So does
    any filter that would overflow. The INT8 ranges are kept, as this rounding is far finer than theirs.
    """
    if path.exists():
        raise FileExistsError(f"{path} exists, and export never replaces a checkpoint; remove it, or name another file")
    original, size = detector_of(checkpoint), checkpoint.image_size
    halved = copy.deepcopy(original)
    for parameter in halved.parameters():
        if parameter.dim() > 1 and (half := parameter.data.half()).isfinite().all():
            parameter.data = half
    shape = 1, original.in_channels, size, size
    errors = largest_errors("half precision", copy.deepcopy(halved).float(), original, shape, ALLOWED)
    ranges = StoredRanges.of(halved, checkpoint.calibration()) if checkpoint.has_ranges() else None
    path.parent.mkdir(parents=True, exist_ok=True)
    write_checkpoint(path, replace(checkpoint, model=halved, training={}, training_tensors={}, ranges=ranges))
    return errors
