"""Which images are for training, validation and testing."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from steelblocks.harness.data.annotation import read_lines
from steelblocks.harness.data.dataset import Problem, Sample
from steelblocks.harness.data.names import ImageIndex, stem

SPLITS = ("train", "val", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | {
    "training": "train",
    "valid": "val",
    "validation": "val",
    "testing": "test",
}


def split_words(name: str) -> list[str]:
    """The words of a name that stand for a split: `val2017` in `instances_val2017`."""
    return [word for word in re.split(r"[\W_]+", name.lower()) if word.rstrip("0123456789") in SPLIT_NAMES]


def _split_named_in(names: Iterable[str]) -> str | None:
    """The split of the last name that stands for exactly one."""
    for name in reversed(list(names)):
        if len(words := split_words(name)) == 1:
            return SPLIT_NAMES[words[0].rstrip("0123456789")]
    return None


def list_name(path: Path) -> str | None:
    """The split, or "trainval", that a file such as `train.txt` or `2007_val.txt` lists."""
    match = re.fullmatch(r"(?:\d+_)?([a-z]+)\d*(?:_list)?\.txt", path.name.lower())
    return (SPLIT_NAMES | {"trainval": "trainval"}).get(match[1]) if match else None


def find_lists(files: Iterable[Path], problems: list[Problem]) -> dict[str, list[Path]]:
    """The lists of one folder. VOC's own `ImageSets/Main` comes first."""
    folders: dict[Path, dict[str, list[Path]]] = defaultdict(dict)
    for path in files:
        if name := list_name(path):
            folders[path.parent].setdefault(name, []).append(path)
    if not folders:
        return {}
    chosen, *others = sorted(folders, key=lambda folder: (folder.name.lower() != "main", len(folder.parts)))
    problems += [Problem(other, "ignored files", f"the split lists in {chosen} are used") for other in others]
    lists = folders[chosen]
    if "train" in lists:
        lists.pop("trainval", None)
    return lists


def _listed_images(place: Path, images: list[Path], index: ImageIndex, problems: list[Problem]) -> Counter[Path]:
    """The images in a folder, or how often a list names each, by its stem or by a path that may be long dead."""
    if place.is_dir():
        return Counter(path for path in images if path.parts[: len(place.parts)] == place.parts)
    try:
        lines = read_lines(place)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error
    found, missing, repeats = Counter[Path](), [], Counter(text for _, text in lines)
    for line, text in lines:
        entry = PureWindowsPath(text.strip('"'))
        if matches := index.find(entry.name, hints=[*reversed(entry.parts), place.stem]):
            for match in matches:
                found[match] = max(found[match], repeats[text] if len(matches) == 1 else 1)
        else:
            missing.append(f"line {line}, {text!r:.100}")
    if missing:
        problems.append(Problem(place, "missing image", f"{len(missing)} entries name no image, from {missing[0]}"))
    return found


def from_places(
    places: dict[str, list[Path]], images: list[Path], index: ImageIndex, problems: list[Problem]
) -> dict[str, Counter[Path]]:
    """Each split's images, from its folders and lists."""
    given = {name: Counter[Path]() for name in places}
    for name, entries in places.items():
        for place in entries:
            given[name] |= _listed_images(place, images, index, problems)
    if "trainval" in given:
        given["train"] = Counter(
            {path: n for path, n in given.pop("trainval").items() if path not in given.get("val", ())}
        )
    return given


def from_names(root: Path, images: dict[Path, str]) -> dict[str, Counter[Path]]:
    """Each split's images, by the names of their folders below `root`, and by the name that each comes with."""
    # A folder that holds every image divides nothing, so `line test 3` is not taken for a split.
    shared = Path(os.path.commonpath([path.parent for path in images])).parts[len(root.parts) :]
    outer = [name for name in shared if name.lower().rstrip("0123456789") in SPLIT_NAMES]
    given: dict[str, Counter[Path]] = defaultdict(Counter)
    for path, name in images.items():
        if split := _split_named_in([*outer, *path.parts[len(root.parts) + len(shared) : -1], name]):
            given[split][path] = 1
    return given


def family(sample: Sample) -> str:
    """Roboflow names the augmented copies of a picture `name_jpg.rf.hash`."""
    return stem(sample.path.name).partition(".rf.")[0]


def deal(samples: list[Sample], names: list[str]) -> dict[str, list[Sample]]:
    """Deals samples to `names` in turn, class by class, in an order that depends on the files alone.

    Images with the same pixels or the same name stay together. Each counts for the rarest class that it shows. A
    class's only image is trained on.
    """
    leaders: dict[str | bytes, str | bytes] = {}

    def leader(key: str | bytes) -> str | bytes:
        while leaders.setdefault(key, key) != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    stems = {sample: family(sample) for sample in samples}
    for sample in samples:
        leaders[leader(sample.digest)] = leader(stems[sample])
    groups = defaultdict(list)
    for sample in samples:
        groups[leader(sample.digest)].append(sample)
    frequency = Counter(label for sample in samples for label in set(sample.labels.tolist()))

    def order(group: list[Sample]) -> tuple[tuple[int, int], bytes]:
        shown = [(-frequency[label], label) for sample in group for label in sample.labels.tolist()]
        name = min(stems[sample] for sample in group)
        return max(shown, default=(0, 0)), hashlib.sha256(name.encode(errors="replace")).digest()

    ordered = sorted(groups.values(), key=order)
    dealt: dict[Sample, str] = {}
    for turn, group in enumerate(ordered):
        only_example = order(group)[0][0] == -1 and turn > 1  # the second turn is validation's, and it needs one
        dealt |= dict.fromkeys(group, "train" if only_example else names[turn % len(names)])
    return {name: [sample for sample in samples if dealt[sample] == name] for name in names}


def set_aside(train: list[Sample], problems: list[Problem]) -> dict[str, list[Sample]]:
    detail = "a ninth of the training images is set aside as one"
    problems.append(Problem(train[0].path.parent, "no validation split", detail))
    return deal(list(dict.fromkeys(train)), ["train", "val", *["train"] * 7])


def complete(
    samples: list[Sample], given: dict[str, Counter[Path]], problems: list[Problem]
) -> dict[str, list[Sample]]:
    """The splits as given; 8:1:1 where none are, and a ninth of training for validation where that one is not."""
    covered = sum(any(sample.path in paths for paths in given.values()) for sample in samples)
    if covered < len(samples) / 2 and (stale := [problem for problem in problems if problem.kind == "missing image"]):
        detail = f"the split lists are of another copy: they name only {covered} of these {len(samples)} images"
        problems.append(Problem(stale[0].where, "ignored files", detail))
        covered = 0
    if not covered:
        return deal(samples, ["train", "val", *["train"] * 4, "test", *["train"] * 3])
    splits = {name: [sample for sample in samples if sample.path in given.get(name, ())] for name in SPLITS}
    used = {sample for members in splits.values() for sample in members}
    problems += [Problem(s.path, "in no split", "the image is left out") for s in samples if s not in used]
    if splits["train"] and not splits["val"]:
        splits |= set_aside(splits["train"], problems)
    return splits | {"train": [sample for sample in splits["train"] for _ in range(given["train"][sample.path])]}


def find_repeats(splits: dict[str, list[Sample]]) -> list[Problem]:
    """Pictures that occur twice: a duplicate within a split, a leak between two."""
    problems, first = [], dict[bytes, tuple[str, Sample]]()
    for name, samples in splits.items():
        for sample in samples:
            other_name, other = first.setdefault(sample.digest, (name, sample))
            if other_name != name:
                problems.append(Problem(sample.path, "leak", f"in {name}, and in {other_name} as {other.path}"))
            elif other is not sample:
                problems.append(Problem(sample.path, "duplicate image", f"the same picture as {other.path}"))
    return problems
