"""Class names: their order, the known mistakes of published sets, and likely slips in others."""

import re
from collections.abc import Sequence
from pathlib import Path

from steelblocks.harness.data.annotation import Annotation
from steelblocks.harness.data.dataset import Problem

# GC10-DET's classes, in pinyin as published and in English as often copied.
_GC10 = re.compile(
    "1chongkong|2hanfeng|3yueyawan|4shuiban|5youban|6siban|7yiwu|8yahen|9zhehen|10yaozhed?|punchinghole|weldingline"
    "|crescentgap|waterspot|oilspot|silkspot|inclusion|rolledpit|crease|waistfolding"
)
_GC10_CORRECTIONS = {"10_yaozhed": "10_yaozhe", "d": None}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _natural(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


def settle_classes(
    root: Path, declared: Sequence[str], annotations: list[Annotation], problems: list[Problem]
) -> list[str]:
    """The declared classes, then the others in natural order. Corrects GC10-DET's mistakes in the annotations."""
    used = {box.name for annotation in annotations for box in annotation.boxes}
    names = [*declared, *sorted(used, key=_natural)]
    if set(names) - {"d", "inclusion", "crease"} and all(
        name == "d" or _GC10.fullmatch(_letters(name)) for name in names
    ):
        for wrong, right in _GC10_CORRECTIONS.items():
            if wrong in names:
                action = f"is read as {right!r}" if right else "is not a class, and its boxes are left out"
                problems.append(Problem(root, "class corrected", f"GC10-DET's {wrong!r} {action}"))
        names = [right for name in names if (right := _GC10_CORRECTIONS.get(name, name))]
        for annotation in annotations:
            boxes = [
                b._replace(name=right) for b in annotation.boxes if (right := _GC10_CORRECTIONS.get(b.name, b.name))
            ]
            if annotation.boxes and not boxes:
                annotation.error = "its only boxes are of the class 'd'"
            annotation.boxes = boxes
    classes, spellings = list(dict.fromkeys(names)), dict[str, str]()
    for name in classes:
        if (other := spellings.setdefault(_letters(name), name)) != name:
            problems.append(Problem(root, "similar classes", f"{other!r} and {name!r} are kept as two classes"))
    return classes
