"""The official layouts of the fine-grained benchmarks.

torchvision reads two of them, but only from folders with the names that its downloads have. These readers
take any name, and the tests hold them to torchvision's.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .._errors import KSPDError
from .reidentification import in_shop, market
from .sample import Dataset, Sample, classes_of
from .walking import listing


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _pairs(path: Path) -> dict[str, str]:
    return dict(line.split(maxsplit=1) for line in _lines(path))


def _cub(root: Path) -> Dataset:
    names, numbers = _pairs(root / "classes.txt"), _pairs(root / "image_class_labels.txt")
    is_train = _pairs(root / "train_test_split.txt")
    samples = [
        Sample(root / "images" / path, names[numbers[image]], "train" if is_train[image] == "1" else "test")
        for image, path in _pairs(root / "images.txt").items()
    ]
    return Dataset(root, samples, list(names.values()))


def _cars_in_two_folders(root: Path) -> Dataset:
    """Today's copies nest each folder in one of its own name, and some lack the test images' labels."""
    from scipy.io import loadmat

    def find(name: str) -> Path | None:
        return next((file for place in ("", "*/", "*/*/") for file in root.glob(place + name)), None)

    names = list(loadmat(str(find("cars_meta.mat") or "cars_meta.mat"), simplify_cells=True)["class_names"])
    lists = {"train": find("cars_train_annos.mat"), "test": find("cars_test_annos_withlabels.mat")}
    samples = []
    for split, file in lists.items():
        folder = root / f"cars_{split}"
        folder = folder / folder.name if (folder / folder.name).is_dir() else folder
        rows = loadmat(str(file), simplify_cells=True)["annotations"] if file else []
        samples += [Sample(folder / row["fname"], names[row["class"] - 1], split) for row in rows]
    notes = [] if lists["test"] else [f"{root} lacks cars_test_annos_withlabels.mat, so it has no test split."]
    return Dataset(root, samples, names, notes=notes)


def _cars_in_one_folder(root: Path) -> Dataset:
    from scipy.io import loadmat

    if not (root / "car_ims").is_dir() and (root / "cars_train").is_dir():
        raise KSPDError(
            f"{root / 'cars_annos.mat'} lists car_ims/, whose images are numbered otherwise than those in cars_train/. "
            "Put the devkit folder and cars_test_annos_withlabels.mat beside it. Each is a download of its own."
        )
    content = loadmat(root / "cars_annos.mat", simplify_cells=True)
    names = list(content["class_names"])
    samples = [
        Sample(root / row["relative_im_path"], names[row["class"] - 1], "test" if row["test"] else "train")
        for row in content["annotations"]
    ]
    return Dataset(root, samples, names)


def _aircraft(root: Path) -> Dataset:
    samples = [
        Sample(root / "images" / f"{image}.jpg", variant, split)
        for split, name in (("train", "trainval"), ("test", "test"))
        for image, variant in _pairs(root / f"images_variant_{name}.txt").items()
    ]
    variants = root / "variants.txt"
    return Dataset(root, samples, _lines(variants) if variants.exists() else classes_of(samples))


def _indoor(root: Path) -> Dataset:
    samples = [
        Sample(root / "Images" / path, path.split("/")[0], split)
        for split in ("train", "test")
        for path in _lines(root / f"{split.title()}Images.txt")
    ]
    return Dataset(root, samples, classes_of(samples))


def _online_products(root: Path) -> Dataset:
    samples = [
        Sample(root / path, product, split)
        for split in ("train", "test")
        for _, product, _, path in (line.split(maxsplit=3) for line in _lines(root / f"Ebay_{split}.txt")[1:])
    ]
    return Dataset(root, samples, sorted(classes_of(samples), key=int))


# The file that gives a layout away, its name, and its reader.
_LAYOUTS: list[tuple[str, str, Callable[[Path], Dataset]]] = [
    ("image_class_labels.txt", "CUB-200-2011", _cub),
    ("devkit/cars_train_annos.mat", "Stanford Cars", _cars_in_two_folders),
    ("car_devkit/devkit/cars_train_annos.mat", "Stanford Cars", _cars_in_two_folders),
    ("cars_annos.mat", "Stanford Cars", _cars_in_one_folder),
    ("images_variant_trainval.txt", "FGVC-Aircraft", _aircraft),
    ("TrainImages.txt", "MIT Indoor 67", _indoor),
    ("Ebay_train.txt", "Stanford Online Products", _online_products),
    ("Eval/list_eval_partition.txt", "In-Shop", in_shop),
    ("list_eval_partition.txt", "In-Shop", in_shop),
    ("bounding_box_train", "Market-1501", market),
]
# The folders that the official archives unpack into.
_INSIDE = (
    "",
    "data",
    "CUB_200_2011",
    "stanford_cars",
    "fgvc-aircraft-2013b/data",
    "Stanford_Online_Products",
    "Market-1501-v15.09.15",
)


def _is_marker(path: Path) -> bool:
    if path.is_dir():
        return bool(listing(path)[0])
    if path.name == "list_eval_partition.txt" and path.is_file():  # CelebA has a list of that name too.
        with path.open("rb") as stream:
            return b"item_id" in stream.read(200)
    return path.is_file()


def read_layout(root: Path) -> Dataset | None:
    """The benchmark in `root`, or None if it holds none."""
    for folder in (root / inside for inside in _INSIDE):
        for marker, name, read in _LAYOUTS:
            if _is_marker(folder / marker):
                try:
                    return replace(read(folder), kind=name)
                except (OSError, KeyError, ValueError, IndexError) as error:
                    raise KSPDError(
                        f"{folder} looks like {name}, but its lists are missing or damaged ({error!r}). "
                        "Unpack the official files again."
                    ) from error
    return None
