"""Tiny copies of the benchmarks' official layouts."""

import itertools

import numpy as np
from scipy.io import savemat

from tests.photographs import write_picture

CLASSES = 4
IMAGES = [(n, *key) for n, key in enumerate(itertools.product(range(CLASSES), ("train", "test"), range(2)), 1)]
"""Number, class, split and position within both."""


def _write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def cub(root):
    for n, c, _, _ in IMAGES:
        write_picture(root / f"images/00{c + 1}.Bird/{n}.jpg", c, n)
    _write(root / "classes.txt", (f"{c + 1} 00{c + 1}.Bird" for c in range(CLASSES)))
    _write(root / "images.txt", (f"{n} 00{c + 1}.Bird/{n}.jpg" for n, c, _, _ in IMAGES))
    _write(root / "image_class_labels.txt", (f"{n} {c + 1}" for n, c, _, _ in IMAGES))
    _write(root / "train_test_split.txt", (f"{n} {int(split == 'train')}" for n, _, split, _ in IMAGES))
    return root


CAR_NAMES = np.array(["Volvo 240", "Audi A4", "Ram C/V", "BMW M3"], object)


def _records(rows, *names):
    return np.array(rows, [(name, object) for name in names])


def cars(root):
    (root / "devkit").mkdir(parents=True)
    savemat(root / "devkit/cars_meta.mat", {"class_names": CAR_NAMES})
    for split, file in (("train", "devkit/cars_train_annos.mat"), ("test", "cars_test_annos_withlabels.mat")):
        rows = [(c + 1, write_picture(root / f"cars_{s}/{n}.jpg", c, n).name) for n, c, s, _ in IMAGES if s == split]
        savemat(root / file, {"annotations": _records(rows, "class", "fname")})
    return root


def cars_in_one_folder(root):
    for n, c, _, _ in IMAGES:
        write_picture(root / f"car_ims/{n}.jpg", c, n)
    rows = _records(
        [(f"car_ims/{n}.jpg", c + 1, s == "test") for n, c, s, _ in IMAGES], "relative_im_path", "class", "test"
    )
    savemat(root / "cars_annos.mat", {"annotations": rows, "class_names": CAR_NAMES})
    return root


def aircraft(root):
    variants = ["707-320", "F/A-18", "Cessna 172", "DC-3"]
    for n, c, _, _ in IMAGES:
        write_picture(root / f"data/images/{n:07}.jpg", c, n)
    _write(root / "data/variants.txt", variants)
    for split, name in (("train", "trainval"), ("test", "test")):
        _write(
            root / f"data/images_variant_{name}.txt", (f"{n:07} {variants[c]}" for n, c, s, _ in IMAGES if s == split)
        )
    return root


def indoor(root):
    for n, c, _, _ in IMAGES:
        write_picture(root / f"Images/room{c}/{n}.jpg", c, n)
    for split in ("train", "test"):
        _write(root / f"{split.title()}Images.txt", (f"room{c}/{n}.jpg" for n, c, s, _ in IMAGES if s == split))
    return root


def products(root):
    for n, c, _, _ in IMAGES:
        write_picture(root / f"mug_final/{n}.JPG", c, n)
    for split, classes in (("train", (0, 1)), ("test", (2, 3))):
        rows = (f"{n} {c + 1} 1 mug_final/{n}.JPG" for n, c, _, _ in IMAGES if c in classes)
        _write(root / f"Ebay_{split}.txt", ["image_id class_id super_class_id path", *rows])
    return root
