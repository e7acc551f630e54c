"""Which label belongs to which image."""

import filecmp
from collections import defaultdict
from pathlib import Path

from steelblocks.harness.data import splits
from steelblocks.harness.data.annotation import Annotation
from steelblocks.harness.data.dataset import Problem
from steelblocks.harness.data.names import ImageIndex, folded, stem


def pair(
    root: Path, images: list[Path], annotations: list[Annotation], index: ImageIndex, problems: list[Problem]
) -> tuple[dict[Path, Annotation], list[Annotation]]:
    """Each image's annotation, and those that found no image.

    A label inside a folder whose name also holds images (`val`, `camera2`) stays there.
    """
    depth = len(root.parts)
    named = {index.key(name) for annotation in annotations for name in annotation.image_names}
    image_folders = {folded(part) for path in images if stem(path.name) in named for part in path.parts[depth:-1]}
    own_stems = {index.key(annotation.image_names[0]) for annotation in annotations}
    claims, unpaired = defaultdict(list), []
    for annotation in annotations:
        folders = [part for part in annotation.path.parts[depth:-1] if folded(part) in image_folders]
        own, *stated = annotation.image_names
        names = [own, *(name for name in stated if index.key(name) not in own_stems)]
        found = next(filter(None, (index.find(name, folders, annotation.hints) for name in names)), [])
        found = [path for path in found if path.is_file()] or found[:1]
        if found and all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
            claims[found[0]].append((len(folders), annotation))
            continue
        unpaired.append(annotation)
        if found:
            detail = f"it fits both {found[0]} and {found[1]}, and is left out"
            problems.append(Problem(annotation.path, "ambiguous label", detail))
        else:
            problems.append(Problem(annotation.path, "orphan label", f"found no image for {own}"))
    pairs = {}
    for path in filter(claims.__contains__, images):
        # Of `all.json` and `train.json`, the second says more.
        ranked = sorted(claims[path], key=lambda claim: (-claim[0], not splits.split_words(claim[1].path.stem)))
        (closeness, chosen), *others = ranked
        pairs[path] = chosen
        for other_closeness, other in others:
            if other_closeness == closeness and [box[1:] for box in other.boxes] != [box[1:] for box in chosen.boxes]:
                chosen.error = f"{other.path} gives the same image other boxes"
            else:
                problems.append(Problem(other.path, "duplicate label", f"{chosen.path} is used for {path.name}"))
    return pairs, unpaired
