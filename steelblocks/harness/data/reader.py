"""From a folder to a data set: its files, the format that they are in, and what is left over."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from steelblocks.harness.data import masks, splits, yolo
from steelblocks.harness.data.annotation import Annotation, Labels, class_name, read_lines
from steelblocks.harness.data.classes import settle_classes
from steelblocks.harness.data.coco import without_other_tasks
from steelblocks.harness.data.dataset import Dataset, Problem
from steelblocks.harness.data.decoder import SUFFIXES
from steelblocks.harness.data.documents import FORMATS, read_document
from steelblocks.harness.data.names import ImageIndex, find_files
from steelblocks.harness.data.pairing import pair
from steelblocks.harness.data.samples import make_sample
from steelblocks.harness.data.unlabelled import confirm_clean, doubt_empty, presume_clean

_YAML = (".yaml", ".yml")


def read_dataset(source: str | os.PathLike[str], unlabelled: str | None = None) -> Dataset:
    """Reads a folder, a YOLO YAML file, or one JSON or XML file for many images. Writes nothing.

    Args:
        unlabelled: "clean" takes an image without a label as clean steel. "skip", the default, leaves it out.
    """
    if unlabelled not in (None, "skip", "clean"):
        raise ValueError(f"unlabelled must be skip or clean, got {unlabelled!r}")
    source, problems = Path(os.path.abspath(source)), list[Problem]()
    folders, files, description = _survey(source, problems)
    root = Path(os.path.commonpath(folders))
    mask_folders = {masks.CLASSES, masks.OBJECTS}
    images = [path for path in _with_suffix(files, *SUFFIXES) if mask_folders.isdisjoint(path.parts)]
    if not images:
        raise ValueError(f"{source}: found no images ({', '.join(SUFFIXES)})")
    index = ImageIndex(images)
    labels, unused = _choose_labels(source, files, description, index, problems)
    classes = settle_classes(root, labels.classes, labels.annotations, problems)
    pairs, unpaired = pair(root, images, labels.annotations, index, problems)
    doubt_empty(pairs, unused, index)
    bare = [path for path in images if path not in pairs]
    clean = presume_clean(bare, [*unused, *unpaired], index) if unlabelled == "clean" else set()
    pairs = {path: pairs.get(path) or Annotation(path, []) for path in images if path in pairs or path in clean}
    problems += [Problem(p, "unlabelled image", "it has no label, and is left out") for p in bare if p not in clean]
    numbers = {name: number for number, name in enumerate(classes)}
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        results = list(pool.map(lambda path: make_sample(path, pairs[path], numbers), pairs))
    samples = [sample for sample, _ in results if sample]
    problems += [problem for _, found in results for problem in found]
    samples = confirm_clean(samples, clean, problems)
    if not samples:
        cause = next((p for p in problems if p.kind.startswith("unreadable")), problems[0] if problems else None)
        forms = f"YOLO, {', '.join(FORMATS[:-1])} or {FORMATS[-1]}"
        raise ValueError(f"{source}: found no usable boxes in {forms} form" + (f" ({cause})" if cause else ""))

    label_files = {annotation.path for annotation in pairs.values()}
    places = labels.splits or splits.find_lists((path for path in files if path not in label_files), problems)
    given = splits.from_places(places, images, index, problems)
    if not any(given.values()):
        given = splits.from_names(root, {path: annotation.subset for path, annotation in pairs.items()})
    divided = splits.complete(samples, given, problems)
    problems += splits.find_repeats(divided)
    dealt = tuple(name for name in ("val", "test") if any(s.path not in given.get(name, ()) for s in divided[name]))
    return Dataset(folders, labels.format, classes, len(images), samples, divided, problems, dealt)


def _with_suffix(files: list[Path], *suffixes: str) -> list[Path]:
    return [path for path in files if path.suffix.lower() in suffixes]


def _survey(source: Path, problems: list[Problem]) -> tuple[list[Path], list[Path], yolo.Description | None]:
    """The data set's folders, the files in them, and its YAML."""
    if not source.exists():
        raise FileNotFoundError(f"{source}: no such folder or file")
    if source.is_dir():
        folders, files = [source], find_files([source])
        candidates = [path for path in _with_suffix(files, *_YAML) if path.is_file()]
    elif source.suffix.lower() in _YAML:
        folders, files, candidates = [], [], [source]
    elif source.suffix.lower() in (".json", ".xml"):
        folder = source.parent if _with_suffix(find_files([source.parent]), *SUFFIXES) else source.parent.parent
        return [folder], [source, *_with_suffix(find_files([folder]), *SUFFIXES)], None
    else:
        raise ValueError(f"{source}: expected a folder, a YOLO YAML file, or a JSON or XML file of labels")
    described = [(path, found) for path in candidates if (found := yolo.read_description(path, problems))]
    if not described:
        if not folders:
            raise ValueError(f"{source} has neither `names` nor `nc`, so it does not describe a data set")
        return folders, files, None
    (first, description), *others = [(path, found) for path, found in described if found.classes] or described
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
) -> tuple[Labels, list[Annotation]]:
    """The format that labels the most images, and the other labels. YOLO text with no class names comes last."""
    formats, broken = {name: Labels(name) for name in FORMATS}, []
    for path in without_other_tasks(_with_suffix(files, ".xml", ".json")):
        try:
            if found := read_document(path, problems):
                formats[found.format].annotations += found.annotations
                formats[found.format].classes += found.classes
        except ValueError as error:
            broken.append(Annotation(path, [path.name] if index.find(path.name) else [], error=str(error)))
    masks.add_masks(files, formats["VOC"].annotations)
    text = _read_text_labels(files, description, index)

    def reach(labels: Labels) -> tuple[bool, int]:
        keys = {index.key(name) for annotation in labels.annotations for name in annotation.image_names}
        count = len(keys & index.named.keys())
        return count > 0 and (labels is not text or bool(text.classes)), count

    candidates = list(formats.values())
    candidates.insert(0 if description else 2, text)
    chosen, *others = sorted(candidates, key=reach, reverse=True)
    for other in others:
        if other.annotations:
            detail = f"the {other.format} labels of {len(other.annotations)} images; the {chosen.format} ones are used"
            problems.append(Problem(other.annotations[0].path.parent, "ignored files", detail))
    for file in broken:
        if file.image_names and chosen.format == ("VOC" if file.path.suffix.lower() == ".xml" else "LabelMe"):
            chosen.annotations.append(file)
        else:
            problems.append(Problem(file.path, "unreadable labels", file.error))
    if chosen is text and text.annotations and text.classes == [*map(str, range(len(text.classes)))]:
        problems.append(Problem(source, "no class names", "no YAML or classes.txt gives any, so numbers serve"))
    if description and chosen is not text and not text.annotations:
        chosen.splits = description.splits
    return chosen, [*broken, *(annotation for other in others for annotation in other.annotations)]


def _read_text_labels(files: list[Path], description: yolo.Description | None, index: ImageIndex) -> Labels:
    name_files = [p for p in files if p.name.lower() == "classes.txt" or p.suffix.lower() in (".names", ".labels")]
    labels = Labels("YOLO")
    if description:
        labels.classes, labels.splits = description.classes, description.splits
    for path in [] if labels.classes else name_files:
        try:
            names = [class_name(name, f"line {line}") for line, name in read_lines(path)]
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        if labels.classes and labels.classes != names:
            raise ValueError(f"{name_files[0]} and {path} name different classes")
        labels.classes = names
    if description and not labels.classes:
        labels.classes = [*map(str, range(description.count))]
    texts = [yolo.read_yolo(path, labels.classes or None) for path in _with_suffix(files, ".txt")]

    def is_label(text: Annotation) -> bool:
        """Lists, notes and class names are text files too."""
        path = text.path
        return (
            index.key(path.name) in index.named or bool(text.boxes) or (not text.error and "labels" in path.parts[-3:])
        )

    def is_broken_label(path: Path) -> bool:
        """For a file with neither an image nor a row that could be read."""
        known = path in name_files or splits.list_name(path) or path.stem.lower().startswith(("readme", "licen"))
        return path.parent in label_folders and not known

    label_folders = {text.path.parent for text in texts if is_label(text)}
    labels.annotations = [text for text in texts if is_label(text) or (text.error and is_broken_label(text.path))]
    return labels
