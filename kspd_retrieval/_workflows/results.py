"""The page of queries beside their matches."""

from collections.abc import Sequence
from pathlib import Path

from .._data import ImageSource
from .._index import Result, Store
from .._reports import Card, Row, also_possible, gallery_page, verdict
from .._search import explain

_EXPLAINED = 10
_NOTE = (
    "The figure is the cosine with the query. Under a match are the query and that match as the model saw them, "
    "lit where they carry their similarity."
)


def results_page(
    store: Store,
    queries: Sequence[tuple[Path, ImageSource]],
    results: Sequence[Result],
    rerank: str | None = None,
    about: str = "",
) -> str:
    """`queries` has each query's file, and the picture that was searched for, which may be a crop of it."""
    runner = store.read(lambda catalogue: store.runner(catalogue.settings.model))
    matched = store.read(lambda catalogue: [catalogue.pictures_of(result.matches) for result in results])
    rows, keypoints = [], rerank == "keypoints"
    for (file, picture), result, pictures in zip(queries, results, matched, strict=True):
        reasons = iter(explain(runner, picture, pictures[:_EXPLAINED], keypoints))
        cards = [Card(picture, "Query", [str(Path(*file.parts[-2:]))], is_query=True)]
        for match, shown in zip(result.matches, pictures, strict=True):
            lines = [Path(match.path).name, *(f"{key}: {value}" for key, value in match.meta.items() if value)]
            score = f"{match.score:.3f}"
            title, *lines = [match.label, score, *lines] if match.label else [score, *lines]
            cards.append(Card(shown, title, lines, why=next(reasons, None)))
        rows.append(Row(": ".join(filter(None, [file.name, verdict(result)])), cards, also_possible(result)))
    note = about + _NOTE + (" Lines join the keypoints that agree." if keypoints else "")
    return gallery_page("Search results", note + (f" The order is that of {rerank}." if rerank else ""), rows)
