"""Finding files, and the image that a label or a line of a list means."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import unquote

from steelblocks.harness.data.decoder import SUFFIXES


def _refuse(error: OSError) -> None:
    raise error


def find_files(folders: Iterable[Path], on_error: Callable[[OSError], None] = _refuse) -> list[Path]:
    """Every file under the folders, through links, but for hidden ones and what macOS adds to archives."""
    found = []
    for folder in folders:
        for parent, children, names in os.walk(folder, onerror=on_error, followlinks=True):
            visible = [Path(parent, name) for name in sorted(children) if name[0] != "." and name != "__MACOSX"]
            children[:] = [c.name for c in visible if not (c.is_symlink() and any(map(c.samefile, c.parents)))]
            found += [Path(parent, name) for name in sorted(names) if name[0] != "."]
    return list(dict.fromkeys(found))


def folded(name: str) -> str:
    """One spelling for the names that Windows and macOS take to be the same."""
    return unicodedata.normalize("NFC", name).casefold()


def stem(name: str) -> str:
    """A file's name without an image's or a label's suffix. Other dots belong to the name."""
    base, suffix = os.path.splitext(folded(name))
    return base if suffix in (*SUFFIXES, ".txt", ".xml", ".json") else base + suffix


class ImageIndex:
    """Finds images by name, in a time that does not grow with the number that share it."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.named: dict[str, set[Path]] = defaultdict(set)
        self.marked: dict[tuple[str, str], set[Path]] = defaultdict(set)
        for path in images:
            key = stem(path.name)
            self.named[key].add(path)
            for mark in (*path.parts, f"depth {len(path.parts)}"):
                self.marked[key, folded(mark)].add(path)

    def spelling(self, name: str) -> str:
        """A label's name for its image, or the nearest that an image has.

        Converters write `a.png.txt`. Label Studio writes names as in a URL, and puts a hash before an upload's.
        Tables pad a name.
        """
        if stem(name) in self.named:
            return name
        plain = unquote(name).rpartition("?d=")[2].rpartition("/")[2].replace("\xa0", " ").strip(" \t\r\n\0")
        names = [plain, re.sub("^[0-9a-f]{8}(-|__)", "", plain)]
        return next((each for each in (*names, *map(stem, (name, *names))) if stem(each) in self.named), name)

    def key(self, name: str) -> str:
        return stem(self.spelling(name))

    def find(self, name: str, folders: Iterable[str] = (), hints: Iterable[str] = ()) -> list[Path]:
        """Images of that name that are in all the `folders`; of several, those that the hints favour."""
        spelling = self.spelling(name)
        key, hints = stem(spelling), hints if spelling == name else [spelling, *hints]
        found = self.named.get(key, set())
        for folder in folders:
            found = found & self.marked.get((key, folded(folder)), set())
        for hint in hints:
            found = found & self.marked.get((key, folded(hint)), set()) or found
        return sorted(found)
