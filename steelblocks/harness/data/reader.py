"""From a folder to a data set: which format it is in, which label belongs to which image, and what is left over."""

import filecmp
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch

from steelblocks.harness.data import splits, yolo
from steelblocks.harness.data.annotation import Annotation, class_name, read_lines
from steelblocks.harness.data.classes import settle_classes
from steelblocks.harness.data.coco import read_coco
from steelblocks.harness.data.dataset import Dataset, Problem
from steelblocks.harness.data.pairing import ImageIndex, find_files, folded, stem
from steelblocks.harness.data.samples import make_sample
from steelblocks.harness.data.voc import read_voc
from steelblocks.harness.images import SUFFIXES

_YAML = (".yaml", ".yml")


@dataclass
class _Labels:
    """All that a folder holds in one format."""

    format: str
    annotations: list[Annotation]
    classes: list[str] = field(default_factory=list)
    splits: dict[str, list[Path]] = field(default_factory=dict)


def read_dataset(source: str | os.PathLike[str]) -> Dataset:
    """Reads a folder, a YOLO YAML file or a COCO JSON file, and writes nothing."""
    source, problems = Path(os.path.abspath(source)), list[Problem]()
    folders, files, description = _survey(source, problems)
    root, images = Path(os.path.commonpath(folders)), _with_suffix(files, *SUFFIXES)
    if not images:
        raise ValueError(f"{source}: found no images ({', '.join(SUFFIXES)})")
    index = ImageIndex(images)
    labels = _choose_labels(source, files, description, index, problems)
    classes = settle_classes(root, labels.classes, labels.annotations, problems)
    pairs = _pair(root, images, labels.annotations, index, problems)
    numbers = {name: number for number, name in enumerate(classes)}
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        results = list(pool.map(lambda path: make_sample(path, pairs[path], numbers), pairs))
    samples = [sample for sample, _ in results if sample]
    problems += [problem for _, found in results for problem in found]
    if not samples or not classes:
        cause = next((p for p in problems if p.kind.startswith("unreadable")), problems[0] if problems else None)
        raise ValueError(
            f"{source}: found no usable boxes in VOC, YOLO or COCO form" + (f" ({cause})" if cause else "")
        )

    label_files = {annotation.path for annotation in pairs.values()}
    places = labels.splits or splits.find_lists((path for path in files if path not in label_files), problems)
    given = splits.from_places(places, images, index, problems)
    if not any(given.values()):
        given = splits.from_names(
            root, {path: pairs[path].path.stem if labels.format == "COCO" else "" for path in pairs}
        )
    divided = splits.complete(samples, given, problems)
    problems += splits.find_repeats(divided)
    return Dataset(folders, labels.format, classes, len(images), samples, divided, problems)


def _with_suffix(files: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def _survey(source: Path, problems: list[Problem]) -> tuple[list[Path], list[Path], yolo.Description | None]:
    """The data set's folders, the files in them, and its YAML."""
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such folder or file")
    if source.is_dir():
        folders, files = [source], find_files([source])
        candidates = _with_suffix(files, *_YAML)
    elif source.suffix.lower() in _YAML:
        folders, files, candidates = [], [], [source]
    elif source.suffix.lower() == ".json":
        folder = source.parent if _with_suffix(find_files([source.parent]), *SUFFIXES) else source.parent.parent
        return [folder], [source, *_with_suffix(find_files([folder]), *SUFFIXES)], None
    else:
        raise ValueError(f"{source}: expected a folder, a YOLO YAML file or a COCO JSON file")
    described = [(path, found) for path in candidates if (found := yolo.read_description(path, problems))]
    if not described:
        if not folders:
            raise ValueError(f"{source} has no `names`, so it does not describe a data set")
        return folders, files, None
    (first, description), *others = described
    for path, other in others:
        if other != description:
            raise ValueError(f"{first} and {path} describe different data sets; name the one to use")
    for place in (place for places in description.splits.values() for place in places):
        for folder in (place, yolo.labels_beside(place)) if place.is_dir() else (place.parent,):
            if folder.is_dir() and not any(folder.is_relative_to(known) for known in folders):
                folders.append(folder)
    files = files if folders == [source] else find_files(folders)
    if not source.is_dir() and not (_with_suffix(files, *SUFFIXES) and _with_suffix(files, ".txt", ".xml", ".json")):
        # The images of its lists, or the labels of its images, are in some other folder beside the YAML.
        folders = [source.parent, *(folder for folder in folders if not folder.is_relative_to(source.parent))]
        files = find_files(folders)
    return folders, files, description


def _choose_labels(
    source: Path, files: list[Path], description: yolo.Description | None, index: ImageIndex, problems: list[Problem]
) -> _Labels:
    """The format that labels the most images. YOLO text with no class names is the last resort."""
    voc = _Labels("VOC", [found for path in _with_suffix(files, ".xml") if (found := read_voc(path))])
    coco = _Labels("COCO", [])
    for path in _with_suffix(files, ".json"):
        classes, annotations = read_coco(path, problems)
        coco.classes += classes
        coco.annotations += annotations
    text = _read_text_labels(files, description, index)

    def reach(labels: _Labels) -> tuple[bool, int]:
        stems = {stem(name) for annotation in labels.annotations for name in annotation.image_names}
        count = len(stems & index.named.keys())
        return count > 0 and (labels is not text or bool(text.classes)), count

    chosen, *others = sorted([text, voc, coco] if description else [voc, coco, text], key=reach, reverse=True)
    for other in others:
        if other.annotations:
            detail = f"the {other.format} labels of {len(other.annotations)} images; the {chosen.format} ones are used"
            problems.append(Problem(other.annotations[0].path.parent, "ignored files", detail))
    if chosen is text and text.annotations and not text.classes:
        problems.append(Problem(source, "no class names", "there is no YAML or classes.txt, so numbers serve as names"))
    if description and chosen is not text and not text.annotations:
        chosen.splits = description.splits
    return chosen


def _read_text_labels(files: list[Path], description: yolo.Description | None, index: ImageIndex) -> _Labels:
    name_files = [path for path in files if path.name.lower() == "classes.txt" or path.suffix.lower() == ".names"]
    labels = _Labels("YOLO", [])
    if description:
        labels.classes, labels.splits = description.classes, description.splits
    for path in [] if description else name_files:
        try:
            names = [class_name(name, f"line {line}") for line, name in read_lines(path)]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        if labels.classes and labels.classes != names:
            raise ValueError(f"{name_files[0]} and {path} name different classes")
        labels.classes = names
    texts = [yolo.read_yolo(path, labels.classes or None) for path in _with_suffix(files, ".txt")]

    def is_label(text: Annotation) -> bool:
        """Lists, notes and class names are text files too."""
        path = text.path
        return stem(path.name) in index.named or bool(text.boxes) or (not text.error and "labels" in path.parts[-3:])

    def is_broken_label(path: Path) -> bool:
        """For a file with neither an image nor a row that could be read."""
        known = path in name_files or splits.list_name(path) or path.stem.lower().startswith(("readme", "licen"))
        return path.parent in label_folders and not known

    label_folders = {text.path.parent for text in texts if is_label(text)}
    labels.annotations = [text for text in texts if is_label(text) or (text.error and is_broken_label(text.path))]
    return labels


def _pair(
    root: Path, images: list[Path], annotations: list[Annotation], index: ImageIndex, problems: list[Problem]
) -> dict[Path, Annotation]:
    """Each image's annotation. A label inside a folder whose name also holds images (`val`, `camera2`) stays there."""
    depth = len(root.parts)
    named = {stem(name) for annotation in annotations for name in annotation.image_names}
    image_folders = {folded(part) for path in images if stem(path.name) in named for part in path.parts[depth:-1]}
    own_stems = {stem(annotation.image_names[0]) for annotation in annotations}
    claims = defaultdict(list)
    for annotation in annotations:
        folders = [part for part in annotation.path.parts[depth:-1] if folded(part) in image_folders]
        own, *stated = annotation.image_names
        names = [own, *(name for name in stated if stem(name) not in own_stems)]
        found = next(filter(None, (index.find(name, folders, annotation.hints) for name in names)), [])
        if found and all(filecmp.cmp(found[0], other, shallow=False) for other in found[1:]):
            claims[found[0]].append((len(folders), annotation))
        elif found:
            detail = f"it fits both {found[0]} and {found[1]}, and is left out"
            problems.append(Problem(annotation.path, "ambiguous label", detail))
        else:
            problems.append(Problem(annotation.path, "orphan label", f"found no image for {own}"))
    pairs = {}
    for path in images:
        if path not in claims:
            problems.append(Problem(path, "unlabelled image", "it has no label, and is left out"))
            continue
        # Of `all.json` and `train.json`, the second says more.
        ranked = sorted(claims[path], key=lambda claim: (-claim[0], not splits.split_words(claim[1].path.stem)))
        (closeness, chosen), *others = ranked
        pairs[path] = chosen
        for other_closeness, other in others:
            if other_closeness == closeness and [box[1:] for box in other.boxes] != [box[1:] for box in chosen.boxes]:
                chosen.error = f"{other.path} gives the same image other boxes"
            else:
                problems.append(Problem(other.path, "duplicate label", f"{chosen.path} is used for {path.name}"))
    return pairs
