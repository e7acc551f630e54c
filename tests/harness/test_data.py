import codecs
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image, ImageOps

from steelblocks.harness.data import read_dataset
from steelblocks.harness.data.images import read_image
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
    yolo_text,
)

FORMATS = ("VOC", "YOLO", "COCO")


def kinds(dataset):
    return Counter(problem.kind for problem in dataset.problems)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_the_same_boxes_and_splits(tmp_path, format):
    assert contents(write_set(tmp_path, format)) == (expected(), [])
    dataset = read_dataset(tmp_path)
    assert (dataset.format, dataset.classes) == (format, ["pit", "scratch"])


@pytest.mark.parametrize("format", FORMATS)
def test_files_as_windows_and_macos_leave_them(tmp_path, format):
    root = write_set(tmp_path / "钢板 défauts [1]", format)
    for path in [path for path in root.rglob("*") if path.is_file()]:
        if path.suffix != ".png":
            put(path, codecs.BOM_UTF8 + b"\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n"))
        put(path.with_name(f"._{path.name}"), b"\0\5\26\7")
        put(root / "__MACOSX" / path.name, b"\0\5\26\7")
        path.rename(path.with_suffix(path.suffix.upper()))
    put(root / "README.txt", "Some notes.")
    put(root / "notes.json", "[1]")
    put(root / "project.xml", "<project/>")
    assert contents(root) == (expected(), [])


def test_a_yaml_elsewhere_finds_its_data_and_keeps_names_as_written(tmp_path):
    write_set(tmp_path / "sets" / "steel", "YOLO")
    put(tmp_path / "project" / "logo.png", picture(9)[0])
    text = "path: ../sets/steel\ntrain: images\\train\nval: [Images/Val]\ntest:\nnames: [no, 010]\n"
    dataset = read_dataset(put(tmp_path / "project" / "steel.yaml", text))
    assert (dataset.classes, dataset.problems) == (["no", "010"], [])
    assert [len(found) for found in dataset.splits.values()] == [6, 2, 0]


def test_darknet_lists_with_dead_paths_and_a_names_file(tmp_path):
    write_set(tmp_path, "YOLO")
    (tmp_path / "data.yaml").unlink()
    put(tmp_path / "obj.names", "pit\nscratch\n")
    put(tmp_path / "train.txt", "".join(f"E:\\old pc\\{seed}.png\n" for seed in range(4)))
    put(tmp_path / "valid.txt", "".join(f"/home/old/{seed}.png\n" for seed in range(4, 8)))
    assert contents(tmp_path) == (expected(4, 4), [])


def test_folders_that_reuse_file_names_keep_their_own_labels(tmp_path):
    for seed, camera in enumerate(("north", "south", "west")):
        put(tmp_path / "images" / camera / "1.png", picture(seed)[0])
        if camera != "west":
            put(tmp_path / "labels" / camera / "1.xml", voc_text(picture(seed)[1]))
    put(tmp_path / "images" / "west" / "2.png", picture(5)[0])
    put(tmp_path / "labels" / "north" / "2.xml", voc_text(picture(6)[1]))
    dataset = read_dataset(tmp_path)
    assert [boxes_of(dataset, sample) for sample in dataset.samples] == [picture(0)[1], picture(1)[1]]
    assert kinds(dataset) == {"orphan label": 1, "unlabelled image": 2}


def test_links_are_followed_without_going_round_in_circles(tmp_path):
    write_set(tmp_path / "line test 3", val=0)
    (tmp_path / "line test 3" / "pictures").symlink_to("images")
    (tmp_path / "line test 3" / "xml" / "up").symlink_to("..")
    dataset = read_dataset(tmp_path)
    assert [len(found) for found in dataset.splits.values()] == [5, 1, 0]
    assert kinds(dataset) == {"unlabelled image": 6}


def test_a_row_past_the_edge_is_clipped_and_reported_by_line(tmp_path):
    label = write_set(tmp_path, "YOLO") / "labels" / "train" / "0.txt"
    put(label, yolo_text(picture(0)[1]) + "\n1 1.02 0.5 0.24 0.5\n")
    splits, (problem,) = contents(tmp_path)
    assert splits["train"]["0"] == [*picture(0)[1], ("scratch", 72, 16, 80, 48)]
    assert problem.startswith(f"{label}:3: bad box")


def test_an_empty_label_is_a_clean_image_and_a_missing_one_is_left_out(tmp_path):
    labels = write_set(tmp_path, "YOLO") / "labels" / "train"
    put(labels / "0.txt", "")
    (labels / "1.txt").rename(labels / "gone.txt")
    splits, problems = contents(tmp_path)
    assert splits["train"]["0"] == []
    assert "1" not in splits["train"]
    assert [p.split(": ")[:2] for p in problems] == [
        [str(labels / "gone.txt"), "orphan label"],
        [str(tmp_path / "images" / "train" / "1.png"), "unlabelled image"],
    ]


def test_a_polygon_gives_its_box(tmp_path):
    put(write_set(tmp_path, "YOLO") / "labels" / "train" / "0.txt", "1 0.5 0.25 0.75 0.5 0.25 0.75")
    assert contents(tmp_path)[0]["train"]["0"] == [("scratch", 20, 16, 60, 48)]


@pytest.mark.parametrize(
    ("format", "file", "content", "cause"),
    [
        ("YOLO", "labels/train/0.txt", "0 0,5 0,5 0,2 0,2", "'0,5', which is not a number"),
        ("YOLO", "labels/train/0.txt", "0 nan 0.5 0.2 0.2", "not a number"),
        ("YOLO", "labels/train/0.txt", "0 40 30 10 10", "expected fractions"),
        ("YOLO", "labels/train/0.txt", "0 0.5 0.5 0.2 0.2 0.9", "6 fields"),
        ("YOLO", "labels/train/0.txt", "2 0.5 0.5 0.2 0.2", "unknown class 2"),
        ("YOLO", "labels/train/0.txt", "0 0.5 0.5 0.2 0.2".encode("utf-16"), "not UTF-8"),
        ("YOLO", "labels/train/0.txt", "0 0.5 0.5 0 0", "no area"),
        ("YOLO", "labels/train/0.txt", "0 0.5 0.5 0.2 0.2\n" * 10_001, "limit of 10,000"),
        ("VOC", "xml/0.xml", voc_text(picture(0)[1])[:-20], "line"),
        ("VOC", "xml/0.xml", voc_text(picture(0)[1]).replace("ymax", "bottom"), "object 1: ymax is missing"),
        ("VOC", "xml/0.xml", voc_text(picture(0)[1], (HEIGHT, WIDTH)), "no EXIF rotation"),
        ("VOC", "xml/0.xml", voc_text([("pit", -0.9, -0.9, 0.5, 0.5)]), "not fractions"),
        ("VOC", "more/0.xml", voc_text(picture(1)[1]), "other boxes"),
        ("VOC", "images/0.png", b"", "not an image"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_cannot_be_trusted_is_named_and_left_out(tmp_path, format, file, content, cause):
    path = put(write_set(tmp_path, format) / file, content)
    splits, problems = contents(tmp_path)
    assert splits["train"].keys() == set("12345")
    assert any(str(path) in problem and cause in problem for problem in problems), problems


def test_an_oversized_label_file_is_not_read(tmp_path):
    with (write_set(tmp_path) / "xml" / "0.xml").open("r+b") as file:
        file.truncate(2**33)
    assert "over the limit of 256 MiB" in contents(tmp_path)[1][0]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("data.yaml", "nc: 3\nnames: [a, b]", "nc is 3"),
        ("data.yaml", "names: {1: a, 2: b}", "numbered from 0"),
        ("data.yaml", "names: [a", "data.yaml"),
        ("data.yaml", "# 数据\nnames: [a, b]".encode("gbk"), "not UTF-8"),
        ("data.yaml", "kpt_shape: [2, 2]\nnames: [a, b]", "key points"),
        ("other.yaml", "names: [b, a]", "name the one to use"),
    ],
)
def test_an_unclear_yaml_is_refused(tmp_path, file, content, cause):
    put(write_set(tmp_path, "YOLO") / file, content)
    with pytest.raises(ValueError, match=cause):
        read_dataset(tmp_path)


def test_another_programs_broken_yaml_does_not_stop_the_reader(tmp_path):
    put(write_set(tmp_path) / "chart.yaml", "{{ template }}: [")
    assert contents(tmp_path)[0] == expected()


def test_coco_as_roboflow_writes_it(tmp_path):
    content = coco_content({"0.png": picture(0)[1], "1.png": []})
    content["categories"] = [{"id": 0, "name": "all"}, *(c | {"supercategory": "all"} for c in content["categories"])]
    content["annotations"] += [content["annotations"][0] | {"image_id": 9}]
    for seed in range(2):
        put(tmp_path / "valid" / f"{seed}.png", picture(seed)[0])
    put(tmp_path / "valid" / "_annotations.coco.json", json.dumps(content))
    dataset = read_dataset(tmp_path)
    assert dataset.classes == ["pit", "scratch"]
    assert [boxes_of(dataset, sample) for sample in dataset.splits["val"]] == [picture(0)[1], []]
    assert kinds(dataset) == {"orphan label": 1}


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_boxes_cover_the_same_marks_under_exif_rotation_and_trailing_bytes(tmp_path, orientation, drawn_on):
    exif, path = Image.Exif(), tmp_path / "a.jpg"
    exif[0x0112] = orientation
    Image.fromarray(picture(1)[0]).save(path, exif=exif, quality=95)
    put(path, before := path.read_bytes() + b"camera notes")
    with Image.open(path) as stored:  # only a quarter turn shows in the stated size
        seen = np.array(stored if drawn_on == "stored" and orientation > 4 else ImageOps.exif_transpose(stored))

    def mark(pixels):
        rows, columns = np.nonzero(pixels > 150)
        return "scratch", columns.min(), rows.min(), columns.max() + 1, rows.max() + 1

    put(tmp_path / "a.xml", voc_text([mark(seen)], seen.shape[::-1]))
    splits, problems = contents(tmp_path)
    assert splits["train"] == {"a": [mark(read_image(path))]}
    assert ["turned image" in problem for problem in problems] == [True] * (orientation in (2, 3, 4))
    assert path.read_bytes() == before


def test_the_fixed_split_is_stratified_and_depends_only_on_the_files(tmp_path):
    for seed in range(60):
        put(tmp_path / "a" / f"{seed}.png", picture(seed)[0])
        put(tmp_path / "a" / f"{seed}.xml", voc_text([("xyz"[seed // 20], 1, 1, 9, 9)]))
    dataset = read_dataset(tmp_path / "a")
    counts = [list(dataset.count_boxes(found).values()) for found in dataset.splits.values()]
    assert counts == [[16] * 3, [2] * 3, [2] * 3]
    assert read_dataset(shutil.copytree(tmp_path / "a", tmp_path / "test")).fingerprint() == dataset.fingerprint()


def test_copies_and_namesakes_stay_in_one_split(tmp_path):
    for seed in range(12):
        for file, pixels in ((f"1/{seed}", seed), (f"2/{seed}", seed + 100), (f"2/copy of {seed}", seed)):
            put(tmp_path / f"{file}.png", picture(pixels)[0])
            put(tmp_path / f"{file}.xml", voc_text(picture(pixels)[1]))
    dataset = read_dataset(tmp_path)
    for found in dataset.splits.values():
        assert set(Counter(sample.path.stem.removeprefix("copy of ") for sample in found).values()) == {3}
    assert kinds(dataset) == {"duplicate image": 12}


def test_a_leak_is_reported_and_a_missing_validation_split_comes_from_training(tmp_path):
    write_set(tmp_path, "YOLO")
    put(tmp_path / "data.yaml", "train: images/train\ntest: images/val\nnames: [pit, scratch]")
    put(tmp_path / "images" / "val" / "7.png", picture(0)[0])
    dataset = read_dataset(tmp_path)
    assert [len(found) for found in dataset.splits.values()] == [5, 1, 2]
    assert kinds(dataset) == {"leak": 1, "no validation split": 1}


def test_gc10_has_ten_classes_and_its_namesakes_do_not_share_a_label(tmp_path):
    names = [
        "1_chongkong",
        "2_hanfeng",
        "3_yueyawan",
        "4_shuiban",
        "5_youban",
        "6_siban",
        "7_yiwu",
        "8_yahen",
        "9_zhehen",
        "10_yaozhe",
    ]
    for seed, labelled in enumerate([*([name] for name in names), ["10_yaozhed", "d"]]):
        put(tmp_path / str(seed % 10 + 1) / f"img_{seed}.png", picture(seed)[0])
        head = f"<folder>{seed % 10 + 1}</folder>"
        put(tmp_path / "lable" / f"img_{seed}.xml", voc_text([(name, 1, 1, 9, 9) for name in labelled], head=head))
    put(tmp_path / "1" / "img_5.png", picture(50)[0])
    dataset = read_dataset(tmp_path)
    assert list(dataset.count_boxes(dataset.samples).items()) == [*((name, 1) for name in names[:9]), (names[9], 2)]
    assert [p.where for p in dataset.problems if p.kind == "unlabelled image"] == [tmp_path / "1" / "img_5.png"]


def test_an_accent_as_macos_writes_it_makes_no_second_class(tmp_path):
    boxes = [("d\u00e9faut", 1, 1, 9, 9), ("de\u0301faut", 2, 2, 9, 9)]
    put(write_set(tmp_path) / "xml" / "0.xml", voc_text(boxes))
    assert read_dataset(tmp_path).classes == ["d\u00e9faut", "pit", "scratch"]


def test_coco_files_for_the_splits_beside_one_for_the_whole(tmp_path):
    whole = coco_content({f"{seed}.png": picture(seed)[1] for seed in range(8)})
    put(write_set(tmp_path, "COCO") / "annotations" / "all.json", json.dumps(whole))
    for path in tmp_path.glob("images/*/*.png"):
        path.rename(tmp_path / path.name)
    assert contents(tmp_path)[0] == expected()


def test_other_sets_keep_a_class_named_d(tmp_path):
    put(write_set(tmp_path) / "xml" / "0.xml", voc_text([("d", 1, 1, 9, 9), ("Pit", 1, 1, 9, 9)]))
    dataset = read_dataset(tmp_path)
    assert (dataset.classes, kinds(dataset)) == (["Pit", "d", "pit", "scratch"], {"similar classes": 1})


@pytest.mark.parametrize(
    ("folder", "splits", "boxes", "classes", "problems"),
    [
        ("NEU-DET", [1440, 180, 0], 3784, 6, {"duplicate box": 3, "duplicate image": 1}),
        ("GC10-DET-sample", [11, 1, 1], 21, 9, {"class corrected": 1}),
        ("layouts/neu-roboflow-yolo", [6, 5, 6], 39, 6, {}),
        ("layouts/neu-yolo-images-first", [11, 6, 0], 36, 6, {}),
        ("layouts/neu-yolo-absolute-paths", [11, 5, 0], 38, 6, {}),
        (
            "layouts/neu-darknet-resized416",
            [13, 2, 2],
            40,
            6,
            {"size differs": 17, "missing image": 2, "ignored files": 2},
        ),
        (
            "layouts/gc10-roboflow-yolo",
            [7, 6, 12],
            46,
            10,
            {"unlabelled image": 11, "orphan label": 7, "leak": 7, "class corrected": 1},
        ),
    ],
)
def test_public_sets_as_they_stand(real_data, folder, splits, boxes, classes, problems):
    dataset = read_dataset(real_data / folder)
    assert [len(found) for found in dataset.splits.values()] == splits
    assert sum(dataset.count_boxes(dataset.samples).values()) == boxes
    assert (len(dataset.classes), kinds(dataset)) == (classes, problems)


def test_boxes_scale_with_a_resized_image(tmp_path):
    put(write_set(tmp_path) / "xml" / "0.xml", voc_text([("pit", 5, 4, 20, 16)], (WIDTH // 2, HEIGHT // 4)))
    assert contents(tmp_path)[0]["train"]["0"] == [("pit", 10, 16, 40, 64)]


def test_a_named_yaml_finds_what_its_folder_would(tmp_path):
    listed, renamed = write_set(tmp_path / "a", "YOLO"), write_set(tmp_path / "b", "YOLO")
    for split, found in expected().items():
        put(listed / "lists" / f"{split}.txt", "".join(f"../images/{split}/{name}.png\n" for name in found))
    put(listed / "data.yaml", "train: lists/train.txt\nval: lists/val.txt\nnames: [pit, scratch]")
    (renamed / "labels").rename(renamed / "annotations")
    assert contents(listed / "data.yaml") == contents(renamed / "data.yaml") == (expected(), [])


def test_trainval_does_not_put_the_validation_images_into_training(tmp_path):
    lists = write_set(tmp_path) / "ImageSets" / "Main"
    put(lists / "trainval.txt", "".join(f"{seed}\n" for seed in range(8)))
    assert contents(tmp_path) == (expected(), [])
    (lists / "train.txt").unlink()
    assert contents(tmp_path) == (expected(), [])


def test_coco_boxes_in_fractions_are_not_read_as_specks(tmp_path):
    content = coco_content({"6.png": [("pit", 0.1, 0.1, 0.5, 0.5)], "7.png": picture(7)[1]})
    put(write_set(tmp_path, "COCO") / "annotations" / "instances_val2017.json", json.dumps(content))
    splits, (problem,) = contents(tmp_path)
    assert splits["val"].keys() == {"7"}
    assert "is in fractions" in problem


@pytest.mark.parametrize("content", ["0 0.5 0.5 0.1 0.1\n7 0.5 0.5 0.1 0.1", "pit 0,5 0,5", "0".encode("utf-16")])
def test_an_orphan_label_with_a_bad_row_is_reported_and_other_text_is_not(tmp_path, content):
    labels = write_set(tmp_path, "YOLO") / "labels" / "train"
    put(labels / "gone.txt", content)
    for other in (labels / "classes.txt", labels / "README.txt", labels / "train.txt", tmp_path / "notes.txt"):
        put(other, "pit\nscratch\n")
    assert [(p.where, p.kind) for p in read_dataset(tmp_path).problems] == [(labels / "gone.txt", "orphan label")]
