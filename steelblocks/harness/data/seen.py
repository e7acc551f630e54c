"""The pictures that a checkpoint was trained on, which must never be scored as validation or test images."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Set
from dataclasses import replace
from pathlib import Path

from steelblocks.harness.checkpoint import read_checkpoint
from steelblocks.harness.data.dataset import Dataset, Problem, Sample, digest_of, key_of
from steelblocks.harness.data.images import read_image
from steelblocks.harness.data.likeness import count_alike
from steelblocks.harness.data.splits import family, set_aside

MAX_COMPARED = 100_000  # pictures, as each likeness is held against every other
_LIKENESS = re.compile("[0-9a-f]{64}")  # a digest's key is shorter


def keys(samples: Iterable[Sample]) -> frozenset[str]:
    return frozenset(key_of(sample.digest) for sample in samples)


def keys_and_likenesses(dataset: Dataset) -> frozenset[str]:
    """Of the training images, for a checkpoint to store.

    A likeness is left out if it fits another picture of the set, as with views of one part from a fixed camera.
    """
    trained, pictures = keys(dataset.splits["train"]), {key_of(s.digest): s.likeness for s in dataset.samples}
    own = [pictures[key] for key in trained] if len(pictures) <= MAX_COMPARED else []
    counts = count_alike(own, [*pictures.values()])
    return trained | {likeness.hex() for likeness, count in zip(own, counts, strict=True) if count == 1}


def unseen(samples: Iterable[Sample], seen: Set[str]) -> list[Sample]:
    """Those that are neither a picture that was `seen` nor a copy of one."""
    rest = [sample for sample in samples if key_of(sample.digest) not in seen]
    likenesses = [bytes.fromhex(key) for key in seen if _LIKENESS.fullmatch(key)]
    counts = count_alike([sample.likeness for sample in rest], likenesses)
    return [sample for sample, count in zip(rest, counts, strict=True) if not count]


def refill(dataset: Dataset, seen: Set[str]) -> dict[str, list[Sample]]:
    """The splits, where those that the reader dealt have swapped their `seen` images for unseen ones of training."""
    splits = dict(dataset.splits)
    for name in dataset.dealt:
        spare = unseen(dict.fromkeys(splits["train"]), seen)
        spare.sort(key=lambda sample: hashlib.sha256(family(sample).encode(errors="replace")).digest())
        kept = unseen(splits[name], seen)
        taken = keys(spare[: len(splits[name]) - len(kept)])
        splits["train"] = unseen(splits["train"], taken) + unseen(splits[name], keys(kept))
        splits[name] = kept + [sample for sample in spare if key_of(sample.digest) in taken]
    return splits


def hold_out(dataset: Dataset, seen: Set[str]) -> Dataset:
    """The splits for a run that starts from weights trained on `seen`. Its own checkpoints give the same again."""
    before, splits, problems = dataset.split("val"), refill(dataset, seen), list(dataset.problems)
    train, trained = splits["train"], seen | keys(splits["train"])
    val, test = unseen(splits["val"], trained), unseen(splits["test"], trained)
    if lost := len(set(before) - set(val)):
        detail = f"{lost} of the {len(before)} validation images are trained on; {len(val)} others are used"
        problems.append(Problem(dataset.root, "trained image", detail))
    if lost and train and not any(len(sample.labels) for sample in val):
        val += (extra := unseen(set_aside(train, problems)["val"], seen))
        train = unseen(train, keys(extra))
    if not val:
        raise ValueError("no image is left to validate on that the model has not been trained on; add some new ones")
    return replace(dataset, splits={"train": train, "val": val, "test": test}, problems=problems)


def trained_on(stored: frozenset[str], path: str | os.PathLike[str], dataset: Dataset | None = None) -> frozenset[str]:
    """What a checkpoint stores, or else what its run's folder tells, and those of the runs that it was tuned from.

    Args:
        dataset: Where to look for the run's images if they have moved.
    """
    found, file, visited = set[str](), Path(path), set[Path]()
    while not stored and file.stem in ("best", "last") and file not in visited:
        visited.add(file)
        try:
            found |= _listed_in(file.with_name("split.json"), dataset)
            file = Path(json.loads(file.with_name("run.json").read_bytes())["weights"])
            with contextlib.suppress(FileNotFoundError):  # its folder may still tell
                stored = read_checkpoint(file).trained_on
        except (OSError, ValueError, LookupError, TypeError):  # the trail ends
            break
    return stored | found


def _listed_in(split_file: Path, dataset: Dataset | None) -> set[str]:
    split = json.loads(split_file.read_bytes())
    known = {sample.path: sample.digest for sample in dataset.samples} if dataset else {}
    roots = [Path(split["root"]), *([dataset.root] if dataset else [])]
    root = max(roots, key=lambda root: sum((root / name).is_file() for name in split["train"]))
    found = set()
    for name in split["train"]:
        with contextlib.suppress(ValueError):
            found.add(key_of(known.get(root / name) or digest_of(read_image(root / name))))
    return found
