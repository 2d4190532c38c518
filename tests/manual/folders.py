"""The folders in which the manual's examples run.

The examples use the Grocery Store set. The tests use a synthetic stand-in with the same layout.
"""

import shutil

import kspd_retrieval as kr
from tests.photographs import write_picture

_APPLES = ["Golden-Delicious", "Granny-Smith", "Pink-Lady", "Red-Delicious", "Royal-Gala"]
_PEARS = ["Anjou", "Conference", "Kaiser"]
_STAND_IN = {
    "Fruit/Apple": _APPLES,
    "Fruit/Pear": _PEARS,
    "Packages/Juice": [
        "Bravo-Apple-Juice",
        "Bravo-Orange-Juice",
        "God-Morgon-Apple-Juice",
        "Tropicana-Juice-Smooth",
        "Tropicana-Mandarin-Morning",
    ],
    "Packages/Milk": ["Arla-Medium-Fat-Milk", "Arla-Standard-Milk"],
    "Packages/Yoghurt": ["Arla-Natural-Yoghurt", "Yoggi-Vanilla-Yoghurt"],
    "Vegetables/Pepper": ["Green-Bell-Pepper", "Red-Bell-Pepper"],
}
_STAND_IN_IMAGES = 15


def write_stand_in(grocery):
    products = [(group, name) for group, names in _STAND_IN.items() for name in names]
    for number, (group, name) in enumerate(products):
        write_picture(
            grocery / "dataset/iconic-images-and-descriptions" / group / name / f"{name}_Iconic.jpg", number, 0
        )
        for seed, split in enumerate(("train", "test")):
            for i in range(1, _STAND_IN_IMAGES + 1):
                write_picture(grocery / "dataset" / split / group / name / f"{name}_{i:03}.jpg", number, 100 * seed + i)
    return grocery


def _copy_some(source, target, count):
    """Copy photographs from all over a product's folder, as 1.jpg, 2.jpg and so on. The last is never among them."""
    photos = sorted(source.glob("*.jpg"))
    target.mkdir(parents=True)
    for i in range(count):
        shutil.copy(photos[i * len(photos) // count], target / f"{i + 1}.jpg")


def write_examples(grocery, folder):
    """Write the files that docs/index.md lists under "The examples"."""
    train, test = grocery / "dataset/train/Fruit", grocery / "dataset/test/Fruit"
    for apple in _APPLES:
        _copy_some(train / "Apple" / apple, folder / "photos/train" / apple, 12)
        _copy_some(test / "Apple" / apple, folder / "photos/test" / apple, 8)
    for pear in _PEARS:
        _copy_some(train / "Pear" / pear, folder / "more" / pear, 2)
    shutil.copy(max(train.glob("Apple/Pink-Lady/*.jpg")), folder / "query.jpg")
    kr.train("cpu", data=folder / "photos", out=folder / "runs/photos")
    shutil.rmtree(folder / "runs/photos/checkpoints")  # They are large, and every page copies this folder.
    kr.Index.build(folder / "indexes/photos", folder / "photos", folder / "runs/photos", split="train").close()
    return folder


def prepare(page, folder, grocery, examples):
    """Create the folder that a page starts from. It lacks whatever the page itself creates."""
    if page.parent.name == "walkthroughs":
        folder.mkdir()
        (folder / "GroceryStoreDataset").symlink_to(grocery)
        return folder
    shutil.copytree(examples, folder)
    text = page.read_text(encoding="utf-8")
    if "--out runs/photos" in text:
        shutil.rmtree(folder / "runs")
    if "index build indexes/photos" in text:
        shutil.rmtree(folder / "indexes")
    return folder
