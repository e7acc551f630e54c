"""XML and JSON files, each handed to the reader of its format."""

import codecs
import json
import re
from pathlib import Path
from xml.etree import ElementTree

from steelblocks.harness.data.annotation import MALFORMED, Labels, cause_of, read_bytes
from steelblocks.harness.data.coco import read_coco
from steelblocks.harness.data.cvat import read_cvat
from steelblocks.harness.data.dataset import Problem
from steelblocks.harness.data.label_studio import read_label_studio
from steelblocks.harness.data.labelme import read_labelme
from steelblocks.harness.data.voc import read_voc

FORMATS = ("VOC", "COCO", "LabelMe", "CVAT", "Label Studio")
MAX_MIB = {".xml": 256, ".json": 2048}


def read_document(path: Path, problems: list[Problem]) -> Labels | None:
    """None for a file of another kind. Raises ValueError with the cause for one that cannot be read."""
    content = read_bytes(path, MAX_MIB[suffix := path.suffix.lower()])
    try:
        return _read_xml(path, content) if suffix == ".xml" else _read_json(path, content, problems)
    except (json.JSONDecodeError, ElementTree.ParseError) as error:
        raise ValueError(f"it is not valid {suffix[1:].upper()} ({error})") from error
    except (*MALFORMED, RecursionError) as error:
        raise ValueError(cause_of(error)) from error


def _read_xml(path: Path, content: bytes) -> Labels | None:
    # The parser itself knows no encoding of several bytes but Unicode's. Windows writes GBK and declares GB2312.
    declared = re.match(rb"\s*<\?xml[^>]*encoding\s*=\s*[\"'](?!utf)([\w.-]+)", content, re.IGNORECASE)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    encoding = re.sub("gb2312|gbk", "gb18030", declared[1].decode().lower()) if declared else encoding
    root = ElementTree.fromstring(content.decode(encoding).lstrip())
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    reader = {"annotation": read_voc, "annotations": read_cvat}.get(root.tag)
    return reader(path, root) if reader else None


def _read_json(path: Path, text: bytes, problems: list[Problem]) -> Labels | None:
    content = json.loads(text)
    items = content if isinstance(content, list) else [content]
    keys = {key for item in items if isinstance(item, dict) for key in item}
    if isinstance(content, dict) and {"images", "annotations"} <= keys:
        return read_coco(path, content, problems)
    if {"data", "annotations"} <= keys or "annotation_id" in keys:
        return read_label_studio(path, items)
    return read_labelme(path, content) if isinstance(content, dict) and "shapes" in keys else None
