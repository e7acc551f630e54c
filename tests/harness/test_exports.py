"""What the labelling tools export. In each, the defect's upright box is BOX."""

import json
import math
import shutil

import numpy as np
import pytest

from steelblocks.harness.data import read_dataset
from tests.harness.sets import (
    HEIGHT,
    WIDTH,
    boxes_of,
    coco_content,
    contents,
    expected,
    picture,
    put,
    voc_text,
    write_set,
)

BOX = ("pit", 30, 12, 50, 52)
SIZE = f'width="{WIDTH}" height="{HEIGHT}"'


def read_one(root, files):
    put(root / "images" / "a.png", picture(0)[0])
    for name, content in files.items():
        put(root / name, json.dumps(content) if isinstance(content, dict | list) else content)
    return contents(root)


def coco(**entry):
    content = coco_content({"a.png": [BOX]})
    content["annotations"][0] |= entry
    return {"a.json": content}


def voc(inside):
    return {"a.xml": f"<annotation><object><name>pit</name>{inside}</object></annotation>"}


def tags(**values):
    return "".join(f"<{name}>{value}</{name}>" for name, value in values.items())


def cvat(shape):
    return {"annotations.xml": f'<annotations><image name="a.png" {SIZE}><tag label="x"/>{shape}</image></annotations>'}


def labelme(kind, *points):
    shape = {"label": "pit", "shape_type": kind, "points": points}
    return {"a.json": {"shapes": [shape], "imagePath": "..\\images\\a.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}}


def studio(*values, image="/data/upload/3/0c9fe2ab-a.png"):
    results = [{"id": "r", "original_width": WIDTH, "original_height": HEIGHT, "value": value} for value in values]
    answers = [{"result": [], "was_cancelled": True}, {"result": [*results, {"value": {"choices": ["bad"]}}]}]
    return {"project-3.json": [{"data": {"image": image}, "annotations": answers}]}


def brush():
    values = np.zeros((HEIGHT, WIDTH, 4), np.uint8)
    values[12:52, 30:50] = 255
    runs = np.split(values.ravel(), np.flatnonzero(np.diff(values.ravel())) + 1)
    bits = f"{values.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for index, run in enumerate(runs):  # the second is listed, and the others repeat
        bits += f"{index != 1:b}11{len(run) - 1:016b}" + f"{run[0]:08b}" * (len(run) if index == 1 else 1)
    return np.packbits([*map(int, bits)]).tolist()


def mask(colour, *boxes):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    for index, (_, x1, y1, x2, y2) in enumerate(boxes):
        pixels[y1:y2, x1:x2] = colour or (index + 1, 0, 0)
    return pixels


MASKS = {"labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\npit:250,50,83::\n"}
MASKS["SegmentationClass/a.png"] = mask((250, 50, 83), BOX)
UPRIGHT = {"x": 37.5, "y": 18.75, "width": 25, "height": 62.5}
TURNED = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
TRACK = (
    '<track label="pit"><box frame="7" outside="0" xtl="30" ytl="12" xbr="50" ybr="52"/><box frame="8" outside="1"/>'
)
SHAPES = {
    "COCO, a mask from CVAT": coco(iscrowd=1, attributes={"occluded": False}, segmentation={"counts": [9]}),
    "COCO, turned": coco(bbox=[20, 22, 40, 20], attributes={"rotation": 270.0}, segmentation=[]),
    "COCO, a polygon alone": coco(bbox=[], segmentation=[[30, 12, 50, 20, 40, 52]]),
    "VOC, turned": voc(f"<bndbox>{tags(xmin=21, ymin=23, xmax=60, ymax=42)}</bndbox>{TURNED}"),
    "VOC, roLabelImg": voc(f"<robndbox>{tags(cx=40, cy=32, w=40, h=20, angle=math.pi / 2)}</robndbox>"),
    "VOC, LabelMe": voc(f"<polygon><pt>{tags(x=30, y=52)}</pt><pt>{tags(x=50, y=12)}</pt></polygon>"),
    "VOC, beside pictures of masks": {"xml/a.xml": voc_text([BOX]), "SegmentationObject/a.png": mask(None, BOX)},
    "VOC, a mask and its box": MASKS | {"Annotations/a.xml": voc_text([BOX])},
    "VOC, a mask and no box": MASKS | {"Annotations/a.xml": voc_text([])},
    "VOC, a mask and no XML": MASKS,
    "CVAT, box": cvat('<box label="pit" xtl="20" ytl="22" xbr="60" ybr="42" rotation="90"/>'),
    "CVAT, polygon": cvat('<polygon label="pit" points="30,12;50,20;40,52"/>'),
    "CVAT, ellipse": cvat('<ellipse label="pit" cx="40" cy="32" rx="20" ry="10" rotation="90"/>'),
    "CVAT, mask": cvat('<mask label="pit" rle="0, 800" left="30" top="12" width="20" height="40"/>'),
    "LabelMe, rectangle": labelme("rectangle", [50, 12], [30, 52]),
    "LabelMe, line": labelme("linestrip", [30, 12], [50, 20], [40, 52]),
    "LabelMe, mask": labelme("mask", [30, 12], [49, 51]),
    "Label Studio, rectangle": studio(UPRIGHT | {"rectanglelabels": ["pit"]}, image="/data/local-files/?d=c%2Fa.png"),
    "Label Studio, label apart": studio(UPRIGHT, UPRIGHT | {"labels": ["pit"]}, image="s3://c/a.png?key=1"),
    "Label Studio, turned": studio(
        {"x": 62.5, "y": 18.75, "width": 50, "height": 31.25, "rotation": 90, "labels": ["pit"]}
    ),
    "Label Studio, polygon": studio({"points": [[37.5, 18.75], [62.5, 81.25]], "polygonlabels": ["pit"]}),
    "Label Studio, ellipse": studio({"x": 50, "y": 50, "radiusX": 12.5, "radiusY": 31.25, "ellipselabels": ["pit"]}),
    "Label Studio, brush": studio({"rle": brush(), "brushlabels": ["pit"]}),
    "Label Studio, JSON-MIN": {
        "p.json": [{"image": "a.png", "annotation_id": 1, "l": [UPRIGHT | {"labels": ["pit"]}]}]
    },
    "YOLO, a.png.txt": {"_darknet.labels": "pit\0", "labels/a.png.txt": "0 0.5 0.5 0.25 0.625"},
    "YOLO, as in a URL": {"classes.txt": "pit", "labels/%61.txt": "0 0.5 0.5 0.25 0.625"},
}


@pytest.mark.parametrize("name", SHAPES)
def test_the_box_covers_what_was_marked(tmp_path, name):
    assert read_one(tmp_path, SHAPES[name]) == ({"train": {"a": [BOX]}, "val": {}, "test": {}}, [])


@pytest.mark.parametrize(
    ("files", "boxes"),
    [
        (labelme("circle", [40, 32], [46, 40]), [("pit", 30, 22, 50, 42)]),
        (labelme("line", [30, 12], [30, 52]), [("pit", 30, 12, 31, 52)]),
        (coco(bbox=[30, 22, 20, 20], attributes={"rotation": 45}), [("pit", 25.858, 17.858, 54.142, 46.142)]),
        (
            MASKS | {"SegmentationObject/a.png": mask(None, BOX, ("pit", 30, 40, 50, 52))},
            [("pit", 30, 12, 50, 40), ("pit", 30, 40, 50, 52)],
        ),
    ],
    ids=["circle", "hairline", "half a right angle", "masks that touch"],
)
def test_other_boxes(tmp_path, files, boxes):
    assert read_one(tmp_path, files)[0]["train"] == {"a": boxes}


@pytest.mark.parametrize("unlabelled", ["skip", "clean"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (labelme("point", [40, 32]), "single point"),
        ({"a.xml": voc_text([])} | labelme("rectangle", [1, 1], [9, 9]), "no boxes, but"),
        (cvat('<skeleton label="pit"/>'), "a skeleton of a.png"),
        (studio(UPRIGHT), "has no name"),
        (coco(bbox=[0, 0, 0, 0], segmentation={"counts": "0"}), "bbox"),
        ({"SegmentationClass/a.png": mask((1, 2, 3), BOX), "Annotations/a.xml": voc_text([])}, "labelmap.txt"),
        ({"a.json": '{"shapes": [{"label": "划痕"}]}'.encode("gbk")}, "save it as UTF-8"),
        ({"a.xml": voc_text([("划痕", 1, 1, 9, 9)]).encode("gbk")}, "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_defect_that_gives_no_box_never_leaves_a_clean_image(tmp_path, files, cause, unlabelled):
    with pytest.raises(ValueError, match=cause):
        read_one(tmp_path, files)
    with pytest.raises(ValueError, match=f"no usable boxes.*{cause}"):
        read_dataset(tmp_path, unlabelled)


@pytest.mark.parametrize(("declared", "encoding"), [("GB2312", "gbk"), ("UTF-16", "utf-16"), ("utf-16", "utf-8")])
def test_xml_is_read_in_the_encoding_that_it_declares(tmp_path, declared, encoding):
    text = voc_text([box := ("鋼板", *BOX[1:])]).replace("?>", f' encoding="{declared}"?>')
    assert read_one(tmp_path, {"a.xml": text.encode(encoding)})[0]["train"] == {"a": [box]}


@pytest.mark.parametrize(("extra", "crowds"), [({}, (1,)), ({"attributes": {}}, ())], ids=["COCO", "CVAT"])
def test_only_a_real_crowd_is_ignored_in_scoring(tmp_path, extra, crowds):
    content = coco_content({"a.png": [BOX, ("pit", 1, 1, 9, 9)]})
    content["annotations"][1] |= {"iscrowd": 1, **extra}
    assert len(read_one(tmp_path, {"a.json": content})[0]["train"]["a"]) == 2
    assert read_dataset(tmp_path).samples[0].crowds == crowds


def test_cvats_subsets_and_video_frames(tmp_path):
    for seed, subset in enumerate(("Train", "Validation")):
        put(tmp_path / "images" / subset / "frame_000007.png", picture(seed)[0])
    tracks = [TRACK.replace("<track", f'<track subset="{subset}"') + "</track>" for subset in ("Train", "Validation")]
    put(tmp_path / "annotations.xml", f"<annotations>{''.join(tracks)}</annotations>")
    frames = {"frame_000007": [BOX]}
    assert contents(tmp_path) == ({"train": frames, "val": frames, "test": {}}, [])


def test_cocos_own_folder(tmp_path):
    folder = write_set(tmp_path, "COCO") / "annotations"
    content = json.loads((folder / "instances_val2017.json").read_text())
    put(folder / "person_keypoints_val2017.json", json.dumps(content | {"annotations": content["annotations"][:1]}))
    put(folder / "captions_val2017.json", json.dumps({"images": content["images"], "annotations": []}))
    assert contents(tmp_path) == (expected(), [])


def test_a_yaml_with_nc_alone_keeps_its_splits(tmp_path):
    put(write_set(tmp_path, "YOLO") / "data.yaml", "Train: images/val\nValidation: images/train\nnc: 3\n")
    put(tmp_path / "model.yaml", "nc: 80\nbackbone: []\n")
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, [*map(len, dataset.splits.values())]) == (["0", "1", "2"], [2, 6, 0])
    put(tmp_path / "classes.txt", "pit\nscratch\ndent\n")
    assert read_dataset(tmp_path).classes == ["pit", "scratch", "dent"]


def test_repeated_lines_weigh_in_training_alone(tmp_path):
    before, lists = read_dataset(write_set(tmp_path)), tmp_path / "ImageSets" / "Main"
    put(lists / "train.txt", "0\n1\n2\n3\n4\n5\n0\n0\n")
    put(lists / "val.txt", "6\n7\n7\n")
    dataset = read_dataset(tmp_path)
    assert ["".join(s.path.stem for s in found) for found in dataset.splits.values()] == ["00012345", "67", ""]
    assert dataset.without_repeats().fingerprint() == before.fingerprint() != dataset.fingerprint()


def test_unlabelled_images_are_clean_on_request_unless_something_shows_a_defect(tmp_path):
    images = write_set(tmp_path, "YOLO") / "images" / "train"
    put(images / "bare.png", picture(20)[0])
    shutil.copy(images / "0.png", images / "copy.png")
    put(images / "other.png", picture(21)[0])
    put(images / "other.xml", voc_text([BOX]))
    assert len(read_dataset(tmp_path).splits["train"]) == 6
    dataset = read_dataset(tmp_path, "clean")
    assert [(s.path.name, len(s.labels)) for s in dataset.splits["train"][6:]] == [("bare.png", 0)]
    assert [p.where for p in dataset.problems if p.kind == "taken as clean"] == [images / "bare.png"]
    put(tmp_path / "more.json", '{"images": [')
    with pytest.raises(ValueError, match="no image can be taken as clean"):
        read_dataset(tmp_path, "clean")


@pytest.mark.parametrize(
    ("levels", "stored", "white"),
    [([900, 900, 3000, 3000, 60000], 255, 4095), ([900], 4095, 4095), ([3000], 65535, 4095), ([60000], 4095, 65535)],
    ids=["a stray image", "a dim batch", "a shallower sensor", "a deeper one"],
)
def test_the_white_level_is_the_sensors(tmp_path, levels, stored, white):
    for index, level in enumerate(levels):
        put(tmp_path / f"{index}.png", np.full((8, 8), level, np.uint16))
    assert read_dataset(tmp_path, "clean").white_level(stored) == white


@pytest.mark.parametrize("name", [" a b.png ", "a\xa0b.png", "a b.png\0\0"])
def test_a_padded_name_finds_its_image_and_a_bad_size_costs_only_its_own(tmp_path, name):
    content = coco_content({name: picture(0)[1], "c.png": picture(1)[1]})
    content["images"][1]["width"] = "n/a"
    for seed, file in enumerate(("a b.png", "c.png")):
        put(tmp_path / file, picture(seed)[0])
    dataset = read_dataset(put(tmp_path / "labels.json", json.dumps(content)), "clean")
    assert {sample.path.name: boxes_of(dataset, sample) for sample in dataset.samples} == {"a b.png": picture(0)[1]}
    assert "its width is 'n/a'" in dataset.problems[0].detail
    content["images"][1]["file_name"] = None
    for text, cause in ((json.dumps(content), "image 1 has no file_name"), ("", "not valid JSON")):
        with pytest.raises(ValueError, match=cause):
            read_dataset(put(tmp_path / "labels.json", text))
