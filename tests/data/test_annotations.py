"""The same boxes in every format, each written by its specification."""

import json

import numpy as np
import pytest
from PIL import Image

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from kspd_retrieval._files import box_of, file_of
from tests.photographs import lookalike

WIDTH, HEIGHT, NAMES = 210, 90, ["007", "no", "thé"]
# The split, the file's stem, and each object's class with its left, top, width and height.
SHELVES = [
    ("train" if n < 4 else "val", f"shelf{n}", [((n + k) % 3, (3 + 70 * k + n, 5 + n, 61, 64 + k)) for k in range(3)])
    for n in range(7)
]
EXPECTED = [
    (split, stem, NAMES[kind], (x, y, x + w, y + h))
    for split, stem, objects in SHELVES
    for kind, (x, y, w, h) in objects
]


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")


def draw(root, place):
    for n, (split, stem, objects) in enumerate(SHELVES):
        shelf = Image.new("RGB", (WIDTH, HEIGHT), "grey")
        for kind, (x, y, w, h) in objects:
            shelf.paste(lookalike(kind, n).resize((w, h)), (x, y))
        file = root / place.format(split=split) / f"{stem}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        shelf.save(file)


def coco(root, images="{split}2017", files="annotations/instances_{split}2017.json", scale=1):
    draw(root, images)
    for wanted in ("train", "val"):
        shelves = [(stem, objects) for split, stem, objects in SHELVES if split == wanted]
        size = {"width": scale * WIDTH, "height": scale * HEIGHT}
        content = {
            "images": [{"id": stem, "file_name": f"{stem}.png", **size} for stem, _ in shelves],
            "annotations": [
                {"image_id": stem, "category_id": 10 * kind, "bbox": [scale * side for side in box], "iscrowd": 0}
                for stem, objects in shelves
                for kind, box in objects
            ],
            "categories": [{"id": 10 * kind, "name": name} for kind, name in enumerate(NAMES)],
        }
        write(root / files.format(split=wanted), json.dumps(content))


def centred(x, y, w, h):
    return [(x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT]


def outline(x, y, w, h):
    return [x / WIDTH, y / HEIGHT, (x + w) / WIDTH, (y + h / 2) / HEIGHT, (x + 9) / WIDTH, (y + h) / HEIGHT]


def yolo(root, images="images/{split}", names=None, values=centred):
    draw(root, images)
    for split, stem, objects in SHELVES:
        rows = (" ".join([str(kind), *(f"{value:.6f}" for value in values(*box))]) for kind, box in objects)
        write(root / images.replace("images", "labels").format(split=split) / f"{stem}.txt", "\r\n".join(rows))
    usual = "path: /elsewhere\ntrain: images/train\nval: images/val\nnames:\n  0: 007\n  1: no\n  2: thé"
    for name, text in (names or {"data.yaml": usual}).items():
        write(root / name, text)


def voc(root, images="JPEGImages", files="Annotations"):
    draw(root, images)
    for split, stem, objects in SHELVES:
        part = "<part><name>lid</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox></part>"
        marked = "".join(
            f"<object>{part}<name>{NAMES[kind]}</name><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
            for kind, (x, y, w, h) in objects
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        text = f"<annotation><filename>old name.jpg</filename>{size}{marked}</annotation>"
        write(root / files.format(split=split) / f"{stem}.xml", text)
    for wanted in ("train", "val") if images == "JPEGImages" else ():
        write(root / f"ImageSets/Main/{wanted}.txt", "\n".join(stem for split, stem, _ in SHELVES if split == wanted))


def table(root, header="xmin,ymin,xmax,ymax", box=lambda x, y, w, h: f"{x},{y},{x + w},{y + h}"):
    draw(root, "images")
    rows = [f"images/{stem}.png,{NAMES[k]},{split},{box(*b)}" for split, stem, objects in SHELVES for k, b in objects]
    write(root / "boxes.csv", "\n".join([f"path,label,split,{header}", *rows]))


def listed(prefix, files):
    """Return lists of each split's images, with the given files."""
    lists = {
        f"{wanted}.txt": "\n".join(f"{prefix}/{stem}.png" for split, stem, _ in SHELVES if split == wanted)
        for wanted in ("train", "val")
    }
    return lists | files


def voc_with_other_names(root):
    voc(root)
    (root / "JPEGImages").rename(root / "images")
    (root / "ImageSets/Main/val.txt").rename(root / "ImageSets/Main/Validation.txt")


ON_COLAB = {"data.yaml": f"train: /content/set/train.txt\nval: /content/set/val.txt\nnames: {NAMES}"}
ROBOFLOW = {"data.yaml": "train: ../train/images\nval: ../val/images\nnc: 3\nnames: ['007', 'no', 'thé']"}
FORMS = {
    "COCO": coco,
    "COCO from Roboflow": lambda root: coco(root, "{split}", "{split}/_annotations.coco.json"),
    "COCO of things called tests": lambda root: coco(root, "images", "covid_test_kits_{split}.json"),
    "COCO of larger originals": lambda root: coco(root, "images", "{split}.json", scale=3),
    "YOLO": yolo,
    "YOLO from Roboflow": lambda root: yolo(root, "{split}/images", ROBOFLOW),
    "YOLO from CVAT": lambda root: yolo(root, "obj_{split}_data", {"obj.names": "\n".join(NAMES)}),
    "YOLO outlines": lambda root: yolo(root, names={"classes.txt": "\n".join(NAMES)}, values=outline),
    "YOLO predictions": lambda root: yolo(root, values=lambda *box: [*centred(*box), 0.9]),
    "YOLO with lists": lambda root: yolo(root, "images", listed("/content/set/images", ON_COLAB)),
    "YOLO for Darknet": lambda root: yolo(root, "obj", listed("data/obj", {"obj.names": "\n".join(NAMES)})),
    "VOC": voc,
    "VOC with other names": voc_with_other_names,
    "CVAT's corners": lambda root: table(root, "xtl,ytl,xbr,ybr"),
    "a corner and a size": lambda root: table(root, "xmin,ymin,width,height", lambda *box: str(box)[1:-1]),
    "one cell from pandas": lambda root: table(root, "bbox", lambda *box: f'"{list(np.array(box, float))}"'),
    "VOC beside its images": lambda root: voc(root, "{split}", "{split}"),
    "one cell": lambda root: table(root, "bbox", lambda *box: f'"{list(box)}"'),
    "one cell from NumPy": lambda root: table(root, "bbox", lambda *box: f"[{' '.join(f'{s}.' for s in box)}]"),
    "decimal commas": lambda root: table(root, "x,y,w,h", lambda *box: ",".join(f'"{side},1"' for side in box)),
}


def found(data):
    samples = read_data(data).samples
    return [(each.split, file_of(each.path).stem, each.label, box_of(each.path)) for each in samples]


@pytest.fixture(scope="module")
def metrics(model_folder, tmp_path_factory):
    table(root := tmp_path_factory.mktemp("boxes"))
    return kr.evaluate(model_folder, root)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_boxes(form, tmp_path):
    FORMS[form](tmp_path)
    assert found(tmp_path) == EXPECTED
    assert read_data(tmp_path).notes == []


@pytest.mark.parametrize("write_set", [coco, yolo, voc])
def test_every_format_gives_the_table_s_metrics(write_set, metrics, model_folder, tmp_path):
    write_set(tmp_path)
    assert 0 < metrics["map@r"] < 1
    assert kr.evaluate(model_folder, tmp_path) == metrics


@pytest.mark.parametrize(
    ("write_set", "file", "count"),
    [(coco, "annotations/instances_train2017.json", 12), (yolo, "data.yaml", 21), (voc, "Annotations/shelf0.xml", 21)],
)
def test_an_annotation_file_is_data(write_set, file, count, tmp_path):
    write_set(tmp_path)
    assert found(tmp_path / file) == EXPECTED[:count]


def test_the_name_of_a_lone_coco_file_is_no_split(tmp_path):
    coco(tmp_path, "images", "covid_test_kits.json")
    assert found(tmp_path / "covid_test_kits.json") == [(None, *box) for _, *box in EXPECTED[12:]]


@pytest.mark.parametrize(("file", "path"), [("shelves.yaml", "sets/shelves"), ("code/data/my.yaml", "../sets/shelves")])
def test_yolo_s_names_are_only_for_the_images_that_it_lists(file, path, tmp_path):
    for name in ("shelves", "others"):
        yolo(tmp_path / "sets" / name)
    write(tmp_path / file, f"path: {path}\ntrain: images/train\nval: images/val\nnames: {NAMES}")
    assert found(tmp_path / file) == EXPECTED


def test_namesakes_stay_in_their_own_split_and_their_own_export(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"yolo/labels/{split}/0.txt", "0.0e+00 5E-1 0.5 1.0e+00 0.5")  # As np.savetxt writes it.
        write(tmp_path / f"yolo/{split}.txt", f"data/images/{split}/0.png")
        (tmp_path / f"yolo/images/{split}").mkdir(parents=True)
        lookalike(0, 0).save(tmp_path / f"yolo/images/{split}/0.png")
    write(tmp_path / "yolo/data.yaml", "path: .\ntrain: train.txt\nval: val.txt\nnames: [a]")
    assert [split for split, *_ in found(tmp_path / "yolo")] == ["train", "val"]
    for task in ("first", "second"):
        coco(tmp_path / "coco" / task)
    assert found(tmp_path / "coco") == 2 * EXPECTED


def test_a_voc_file_without_its_image_does_not_mark_another(tmp_path, caplog):
    voc(tmp_path)
    (tmp_path / "JPEGImages/shelf0.png").unlink()
    file = tmp_path / "Annotations/shelf0.xml"
    write(file, file.read_text().replace("old name.jpg", "shelf1.png"))
    assert found(tmp_path) == EXPECTED[3:]
    assert "Left out 3 annotations whose image is missing" in caplog.text


def test_corners_in_the_place_of_a_size_are_refused(tmp_path):
    table(tmp_path, "bbox", lambda x, y, w, h: f'"{[x, y, x + w, y + h]}"')
    with pytest.raises(kr.KSPDError, match="If they are corners"):
        read_data(tmp_path)


def edited(root, change):
    coco(root)
    file = root / "annotations/instances_train2017.json"
    change(content := json.loads(file.read_text()))
    file.write_text(json.dumps(content))


def test_coco_s_bursts_and_turned_boxes_are_read_and_its_panoptic_file_is_named(tmp_path):
    def change(coco):
        coco["images"][0]["seq_id"] = "burst"
        coco["annotations"][0].update(bbox=[0, 35, 60, 10], attributes={"rotation": 90})

    edited(tmp_path, change)
    panoptic = {"images": [], "annotations": [{"image_id": 1, "segments_info": []}], "categories": []}
    write(tmp_path / "annotations/panoptic_train2017.json", json.dumps(panoptic))
    data = read_data(tmp_path)
    assert (box_of(data.samples[0].path), data.samples[0].scene) == ((25, 10, 35, 70), "burst")
    assert "Did not read annotations/panoptic" in data.notes[0]


@pytest.mark.parametrize(
    ("change", "left_out", "reason"),
    [
        (lambda coco: coco["annotations"][0].update(iscrowd=1), 1, "of crowds"),
        (lambda coco: coco["annotations"][0].update(bbox=[300, 0, 9, 9]), 1, "under two pixels"),
        (lambda coco: coco["annotations"].append(coco["annotations"][0] | {"category_id": 20}), 1, "two labels"),
        (lambda coco: coco["images"][0].update(width=HEIGHT, height=WIDTH), 3, "another shape"),
    ],
)
def test_what_is_left_out_is_said(change, left_out, reason, tmp_path, caplog):
    edited(tmp_path, change)
    assert found(tmp_path) == EXPECTED[left_out:]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("write_set", "file", "text", "message"),
    [
        (yolo, "labels/val/shelf4.txt", "0 .5 .5 .2 .2\n7 .5 .5 .2 .2", "line 2 is not valid YOLO: data.yaml names no"),
        (yolo, "labels/val/shelf4.txt", "0 50 50 20 20", "not fractions"),
        (voc, "Annotations/shelf0.xml", "<annotation><object>", "not valid XML"),
        (voc, "Annotations/shelf0.xml", '<?xml version="1.0" encoding="ANSI"?><annotation/>', "as UTF-8"),
        (table, "boxes.csv", 'path,label\nimages/shelf0.png,"[{""x"": 3}]"', "is an annotation"),
        (coco, "cut.json", '{"images": [], "annotations": [', "not valid JSON"),
        (coco, "odd.json", '{"images": [], "annotations": [{"image_id": 3}], "categories": []}', "id 3 is missing"),
        (table, "boxes.csv", "path,label,x,y,w,h\nimages/shelf0.png,a,.5,.5,.2,.2", "not in fractions"),
    ],
)
def test_a_damaged_file_is_named(write_set, file, text, message, tmp_path):
    write_set(tmp_path)
    write(tmp_path / file, text)
    with pytest.raises(kr.KSPDError, match=f"{file.rpartition('/')[2]}.*{message}"):
        read_data(tmp_path)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("images/shelf0.json", '{"version": "5", "shapes": []}'),
        ("annotations.xml", "<annotations><image name='shelf0.png'/></annotations>"),
        ("labels/shelf0.txt", "0 0.5 0.5 0.2 0.2"),
        ("meta/labels.csv", "path,label"),
        ("labels.xls", ""),
        ("label_2/shelf0.txt", "Car 0.00 0 -1.58 10.0 20.0 40.0 60.0"),
        ("default.txt", "shelf0.png 0"),
        ("labels.json", '{"shelf0.png": "a"}'),
    ],
)
def test_a_file_that_is_not_read_is_named_and_a_container_is_no_class(file, text, model_folder, tmp_path, caplog):
    draw(tmp_path / "set", "images")
    write(tmp_path / "set" / file, text)
    with kr.Index.build(tmp_path / "index", tmp_path / "set", model_folder) as index:
        assert index.info()["labels"] == 0
    assert f"Did not read {file}" in caplog.text


def test_a_detector_s_boxes_do_not_overrule_folders_of_classes(tmp_path, caplog):
    for n, folder in enumerate(("wren", "robin")):
        write(tmp_path / folder / "1.txt", "0 0.5 0.5 0.5 0.5")
        lookalike(n, 0).save(tmp_path / folder / "1.png")
    write(tmp_path / "obj.names", "bird")
    assert read_data(tmp_path).classes == ["robin", "wren"]
    assert "Did not read robin/1.txt" in caplog.text
    assert read_data(tmp_path / "obj.names").classes == ["bird"]
