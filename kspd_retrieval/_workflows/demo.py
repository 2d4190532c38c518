"""`kspd demo`: train, measure, index and search, on photographs that come with scikit-image."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data as skimage_data

from .._console import say
from .._files import atomically, require_unused, write_text
from .._index import BrowsableIndex
from .._models import load_model
from .._reports import Figures
from .results import results_page
from .train import train

_PHOTOGRAPHS = {
    "astronaut": skimage_data.astronaut,
    "brick": skimage_data.brick,
    "cat": skimage_data.chelsea,
    "coffee": skimage_data.coffee,
    "galaxies": skimage_data.hubble_deep_field,
    "grass": skimage_data.grass,
    "gravel": skimage_data.gravel,
    "motorcycle": lambda: skimage_data.stereo_motorcycle()[0],
    "tissue": skimage_data.immunohistochemistry,
}
_QUERIED = ("motorcycle", "gravel", "tissue", "coffee", "cat")
_ABOUT = (
    "Each class is one photograph, cut into tiles, and a query is a tile that training never saw. "
    "The query's file name gives the right answer. "
)
_GRID = 4  # Squares along each side of a photograph.
_TILE = 128  # A tile's side in pixels.
_SETTINGS = {"data.image_size": _TILE}


def cut_tiles(folder: Path) -> None:
    """Write a small data set into `folder`, with one class for each photograph.

    A photograph is divided like a chessboard. The squares of one colour give three training tiles
    each, two of which are smaller random crops. The other squares give one test tile each.
    """
    rng = np.random.default_rng(0)
    for name, load in _PHOTOGRAPHS.items():
        photograph = Image.fromarray(load())
        width, height = photograph.width / _GRID, photograph.height / _GRID
        for row, column in itertools.product(range(_GRID), repeat=2):
            if (row + column) % 2:
                split, suffixes = "train", "abc"
            else:
                split, suffixes = "test", "a"
            class_folder = folder / split / name
            class_folder.mkdir(parents=True, exist_ok=True)
            for suffix in suffixes:
                side = min(width, height)
                if suffix != "a":
                    side *= rng.uniform(0.6, 1)
                x = column * width + rng.uniform(0, width - side)
                y = row * height + rng.uniform(0, height - side)
                tile = photograph.resize((_TILE, _TILE), box=(x, y, x + side, y + side))
                tile.save(class_folder / f"{name}-{row}{column}{suffix}.jpg", quality=92)


def unused_folder(name: str) -> Path:
    """The first of `name`, `name-2`, `name-3` and so on that does not exist."""
    folder = Path(name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder


def demo(out: Path, device: str | None) -> Figures:
    """Create `photos`, `run`, `index` and `results.html` in `out`. Returns the run's metrics."""
    require_unused(out)
    load_model()  # Download the weights first, so that a failure leaves nothing behind.
    photos = out / "photos"
    with atomically(photos) as partial:
        cut_tiles(partial)
    metrics = train("cpu", {"data.root": photos} | _SETTINGS, out=out / "run", device=device)
    say("Indexing the training tiles, and searching them for some test tiles.")
    queries = [photos / "test" / name / f"{name}-11a.jpg" for name in _QUERIED]
    with BrowsableIndex.build(out / "index", photos, out / "run", split="train", device=device) as index:
        results = index.query_many(queries, k=5)
        pictures = [(query, query) for query in queries]
        page = results_page(index, pictures, results, about=_ABOUT)
    write_text(out / "results.html", page)
    return metrics
