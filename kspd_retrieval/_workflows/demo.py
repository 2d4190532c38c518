"""The whole way on photographs that scikit-image ships: train, measure, index, search."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data as skimage_data

from .._console import say
from .._files import atomically, require_unused, write_text
from .._index import Index, open_store
from .._models import load_model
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
    "Its file's name tells the right answer. "
)
_GRID, _TILE = 4, 128
_SETTINGS = {"data.image_size": _TILE}


def cut_tiles(folder: Path) -> None:
    """Each photograph is a chessboard. Tiles from its white squares train, and those from its black ones test."""
    rng = np.random.default_rng(0)
    for name, load in _PHOTOGRAPHS.items():
        photograph = Image.fromarray(load())
        width, height = photograph.width / _GRID, photograph.height / _GRID
        for row, column in itertools.product(range(_GRID), repeat=2):
            split, copies = ("train", 3) if (row + column) % 2 else ("test", 1)
            (folder / split / name).mkdir(parents=True, exist_ok=True)
            for copy in range(copies):
                side = min(width, height) * (rng.uniform(0.6, 1) if copy else 1)
                x, y = column * width + rng.uniform(0, width - side), row * height + rng.uniform(0, height - side)
                tile = photograph.resize((_TILE, _TILE), box=(x, y, x + side, y + side))
                tile.save(folder / split / name / f"{name}-{row}{column}{'abc'[copy]}.jpg", quality=92)


def unused_folder(name: str) -> Path:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def demo(out: Path, device: str | None) -> dict[str, float]:
    """Leaves `photos`, `run`, `index` and `results.html` in `out`, and returns the run's metrics."""
    require_unused(out)
    load_model()  # A download that fails should leave nothing behind.
    with atomically(photos := out / "photos") as partial:
        cut_tiles(partial)
    metrics = train("cpu", {"data.root": photos} | _SETTINGS, out=out / "run", device=device)
    say("Indexing the training tiles, and searching them for some test tiles.")
    queries = [photos / "test" / name / f"{name}-11a.jpg" for name in _QUERIED]
    with Index.build(out / "index", photos, out / "run", split="train", device=device) as index:
        results = index.query_many(queries, k=5)
    page = results_page(open_store(out / "index", device), [(query, query) for query in queries], results, about=_ABOUT)
    write_text(out / "results.html", page)
    return metrics
