"""Taking images without a label as clean steel, but for those that something shows to have defects."""

from pathlib import Path

from steelblocks.harness.data.annotation import Annotation
from steelblocks.harness.data.dataset import Problem, Sample
from steelblocks.harness.data.pairing import ImageIndex, stem


def presume_clean(images: list[Path], unused: list[Annotation], index: ImageIndex) -> set[Path]:
    """Those of the images that none of the unused labels may be for."""
    for label in unused:
        if not label.image_names:
            raise ValueError(f"no image can be taken as clean while {label.path} cannot be read: {label.error}")
    doubted = {index.key(name) for label in unused if label.boxes or label.error for name in label.image_names}
    return {path for path in images if stem(path.name) not in doubted}


def confirm_clean(samples: list[Sample], presumed: set[Path], problems: list[Problem]) -> list[Sample]:
    """The samples, without the unlabelled copies of pictures that have defects."""
    marked, kept = {sample.digest: sample.path for sample in samples if len(sample.labels)}, []
    for sample in samples:
        if sample.path in presumed and sample.digest in marked:
            detail = f"it is the same picture as {marked[sample.digest]}, and is left out"
            problems.append(Problem(sample.path, "unlabelled image", detail))
            continue
        kept.append(sample)
        if sample.path in presumed:
            problems.append(Problem(sample.path, "taken as clean", "it has no label (--unlabelled clean)"))
    return kept
