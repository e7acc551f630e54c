"""Which images are clean steel: none that a label, even an unused one, shows to have defects."""

from pathlib import Path

from steelblocks.harness.data.annotation import Annotation
from steelblocks.harness.data.dataset import Problem, Sample
from steelblocks.harness.data.names import ImageIndex, stem


def doubt_empty(pairs: dict[Path, Annotation], unused: list[Annotation], index: ImageIndex) -> None:
    """An export that cannot hold a shape writes an empty label, while another export beside it has the defect."""
    for label in unused:
        for name in label.image_names if label.boxes else ():
            found = index.find(name, hints=label.hints)
            if len(found) == 1 and found[0] in pairs and not pairs[found[0]].boxes:
                pairs[found[0]].error = f"it has no boxes, but {label.path} has"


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
