"""The HTML page of `kspd index query`, which shows each query beside its matches."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from .._data import ImageSource
from .._errors import KSPDError
from .._index import BrowsableIndex, Match, Result
from .._reports import Card, Row, Sighted, also_possible, as_settings, gallery_page, isolated, verdict, where_found
from .._search import Explanation, explain

_MATCHES_EXPLAINED = 10
_NOTE = (
    "The number under a match is its cosine similarity to the query. The two small pictures show "
    "the query and the match as the model saw them. Their bright regions contribute most to the "
    "similarity. Click them to enlarge them."
)


def _match_card(match: Match, picture: ImageSource, why: Explanation | None) -> Card:
    lines = [f"{match.score:.3f}", Path(match.path).name]
    lines += [f"{key}: {value}" for key, value in match.meta.items() if value]
    if match.label:
        return Card(picture, match.label, lines, why=why)
    score, *other_lines = lines
    return Card(picture, score, other_lines, why=why)


def results_page(
    index: BrowsableIndex,
    queries: Sequence[tuple[Path, ImageSource]],
    results: Sequence[Result],
    rerank: str | None = None,
    about: str = "",
) -> str:
    """Returns the page's HTML.

    Args:
        queries: For each query, its file and the picture that was searched for. The picture is
            either that file or a crop of it.
        rerank: The name of the re-ranker that ordered the matches, if any.
        about: Text for the start of the page's introduction.
    """
    _, runner = index.model()
    matched = [index.images_of(result.matches) for result in results]
    rows = []
    for (file, query), result, pictures in zip(queries, results, matched, strict=True):
        explanations = iter(explain(runner, query, pictures[:_MATCHES_EXPLAINED]))
        folder_and_name = str(Path(*file.parts[-2:]))
        sighted = None
        if result.sighting:
            with suppress(KSPDError):  # The image may have been removed since.
                sighted = Sighted(query, index.image(result.sighting.id), result.sighting)
        lines = [folder_and_name, *([where_found(result)] if sighted else [])]
        cards = [Card(query, "Query", lines, is_query=True, sighted=sighted)]
        for match, picture in zip(result.matches, pictures, strict=True):
            cards.append(_match_card(match, picture, next(explanations, None)))
        heading = isolated(file.name)
        if answer := verdict(result):
            heading += f": {answer}"
        rows.append(Row(heading, cards, also_possible(result)))

    note = about + _NOTE
    if any(result.sighting for result in results):
        note += " Where keypoints found the best class in a query, it is outlined, and dots mark the points that match."
    if rerank:
        note += f" The matches are in the order of the re-ranker {rerank}."
    return gallery_page("Search results", note, rows, as_settings({"index": Path(index.name).name, **index.facts()}))
