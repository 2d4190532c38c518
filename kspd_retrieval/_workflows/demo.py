"""`kspd demo`: index a catalogue of one picture a product, and recognise the products in a shop."""

from pathlib import Path

from .._console import say
from .._files import atomically, require_unused, write_text
from .._index import BrowsableIndex
from .._models import load_model
from .._reports import Figures
from .demo_pictures import FLAVOURS, STRANGER, in_a_shop, pack_shot
from .index_report import as_page, figures_of
from .results import results_page

_PHOTOS_OF_EACH = 3
_ABOUT = (
    "The index has one pack shot of each carton. kspd drew those, and the queries too. "
    f"A query's folder gives the right answer, and {STRANGER.label} is not in the catalogue. "
)


def _draw(catalogue: Path, photos: Path) -> None:
    for flavour in FLAVOURS:
        (catalogue / flavour.label).mkdir(parents=True)
        pack_shot(flavour).save(catalogue / flavour.label / "pack-shot.png")
    for flavour in (*FLAVOURS, STRANGER):
        (photos / flavour.label).mkdir(parents=True)
        for number in range(1, 1 + _PHOTOS_OF_EACH):
            in_a_shop(flavour, number).save(photos / flavour.label / f"{flavour.label}-{number}.jpg", quality=88)


def unused_folder(name: str) -> Path:
    """The first of `name`, `name-2`, `name-3` and so on that does not exist."""
    folder = Path(name)
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{name}-{number}")
    return folder


def demo(out: Path, device: str | None) -> Figures:
    """Create `catalogue`, `photos`, `index` and two pages in `out`. Returns the index's figures on the photos."""
    require_unused(out)
    load_model()  # Download the weights first, so that a failure leaves nothing behind.
    with atomically(out / "catalogue") as catalogue, atomically(out / "photos") as photos:
        _draw(catalogue, photos)
    with BrowsableIndex.build(out / "index", out / "catalogue", device=device) as index:
        say("Asking for the cartons as they are held up in a shop.")
        assessment = index.assess(out / "photos", None)
        settings = {"index": f"{out.name}/index", "queries": "photos", **index.facts()}
        write_text(out / "evaluation.html", as_page(assessment, settings, index.some_views()))
        queries = sorted((out / "photos").glob("*/*-1.jpg"))
        results = index.query_many(queries, k=4)
        write_text(out / "results.html", results_page(index, [(each, each) for each in queries], results, about=_ABOUT))
    return figures_of(assessment)
