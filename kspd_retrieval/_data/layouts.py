"""Recognises and reads the fine-grained benchmarks in their official layouts.

torchvision reads two of them, but only from folders with the names that its downloads have. The
readers here accept any name, and the tests check that they agree with torchvision's.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from .._errors import KSPDError
from .reidentification import in_shop, market
from .sample import Dataset, Sample, classes_of
from .walking import listing


def _lines(path: Path) -> list[str]:
    lines = path.read_text(encoding="utf-8-sig").splitlines()
    return [line.strip() for line in lines if line.strip()]


def _pairs(path: Path) -> dict[str, str]:
    """Map the first word of each line to the rest of that line."""
    return dict(line.split(maxsplit=1) for line in _lines(path))


def _cub(root: Path) -> Dataset:
    class_names = _pairs(root / "classes.txt")
    class_numbers = _pairs(root / "image_class_labels.txt")
    is_train = _pairs(root / "train_test_split.txt")
    samples = []
    for image, path in _pairs(root / "images.txt").items():
        label = class_names[class_numbers[image]]
        split = "train" if is_train[image] == "1" else "test"
        samples.append(Sample(root / "images" / path, label, split))
    return Dataset(root, samples, list(class_names.values()))


def _cars_in_two_folders(root: Path) -> Dataset:
    """Read Stanford Cars from cars_train/ and cars_test/.

    Many copies nest each folder in another of the same name, and some lack the test labels.
    """
    from scipy.io import loadmat

    def find(name: str) -> Path | None:
        for folders in ("", "*/", "*/*/"):
            if file := next(root.glob(folders + name), None):
                return file
        return None

    meta = find("cars_meta.mat") or "cars_meta.mat"  # If it is missing, loadmat's error names it.
    names = list(loadmat(str(meta), simplify_cells=True)["class_names"])
    lists = {"train": find("cars_train_annos.mat"), "test": find("cars_test_annos_withlabels.mat")}
    samples = []
    for split, file in lists.items():
        if file is None:
            continue
        folder = root / f"cars_{split}"
        if (folder / folder.name).is_dir():
            folder = folder / folder.name
        rows = loadmat(str(file), simplify_cells=True)["annotations"]
        samples += [Sample(folder / row["fname"], names[row["class"] - 1], split) for row in rows]
    notes = []
    if lists["test"] is None:
        notes.append(f"{root} lacks cars_test_annos_withlabels.mat, so it has no test split.")
    return Dataset(root, samples, names, notes=notes)


def _cars_in_one_folder(root: Path) -> Dataset:
    from scipy.io import loadmat

    if not (root / "car_ims").is_dir() and (root / "cars_train").is_dir():
        raise KSPDError(
            f"{root / 'cars_annos.mat'} describes car_ims/, whose images are numbered differently "
            "from those in cars_train/. Download the devkit folder and "
            "cars_test_annos_withlabels.mat separately, and put them beside it."
        )
    content = loadmat(root / "cars_annos.mat", simplify_cells=True)
    names = list(content["class_names"])
    samples = []
    for row in content["annotations"]:
        path = root / row["relative_im_path"]
        label = names[row["class"] - 1]
        samples.append(Sample(path, label, "test" if row["test"] else "train"))
    return Dataset(root, samples, names)


def _aircraft(root: Path) -> Dataset:
    samples = []
    for split, official_name in (("train", "trainval"), ("test", "test")):
        for image, variant in _pairs(root / f"images_variant_{official_name}.txt").items():
            samples.append(Sample(root / "images" / f"{image}.jpg", variant, split))
    variants = root / "variants.txt"
    return Dataset(root, samples, _lines(variants) if variants.exists() else classes_of(samples))


def _indoor(root: Path) -> Dataset:
    samples = []
    for split in ("train", "test"):
        for path in _lines(root / f"{split.title()}Images.txt"):
            label = path.split("/")[0]
            samples.append(Sample(root / "Images" / path, label, split))
    return Dataset(root, samples, classes_of(samples))


def _online_products(root: Path) -> Dataset:
    samples = []
    for split in ("train", "test"):
        for line in _lines(root / f"Ebay_{split}.txt")[1:]:  # The first line is a header.
            _image, product, _category, path = line.split(maxsplit=3)
            samples.append(Sample(root / path, product, split))
    return Dataset(root, samples, sorted(classes_of(samples), key=int))


# For each layout: the file or folder that marks it, the benchmark's name, and its reader.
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
_ARCHIVE_FOLDERS = (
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
        return bool(listing(path).images)
    # CelebA has a list with the same name as In-Shop's, so the header must tell them apart.
    if path.name == "list_eval_partition.txt" and path.is_file():
        with path.open("rb") as stream:
            return b"item_id" in stream.read(200)
    return path.is_file()


def read_layout(root: Path) -> Dataset | None:
    """Return the benchmark in `root`, or None if the folder has no layout that is known."""
    for archive_folder in _ARCHIVE_FOLDERS:
        folder = root / archive_folder
        for marker, name, read in _LAYOUTS:
            if not _is_marker(folder / marker):
                continue
            try:
                return replace(read(folder), kind=name, drop_copies=False)  # Its protocol measures them.
            except (OSError, KeyError, ValueError, IndexError) as error:
                raise KSPDError(
                    f"{folder} looks like {name}, but its lists are missing or damaged "
                    f"({error!r}). Unpack the official files again."
                ) from error
    return None
