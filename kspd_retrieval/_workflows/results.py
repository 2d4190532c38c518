"""The HTML page of `kspd index query`, which shows each query beside its matches."""

from collections.abc import Sequence
from pathlib import Path

from .._data import ImageSource
from .._index import BrowsableIndex, Match, Result
from .._reports import Card, Row, also_possible, as_settings, gallery_page, isolated, verdict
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
    with_keypoints = rerank == "keypoints"
    rows = []
    for (file, query), result, pictures in zip(queries, results, matched, strict=True):
        explanations = iter(explain(runner, query, pictures[:_MATCHES_EXPLAINED], with_keypoints))
        folder_and_name = str(Path(*file.parts[-2:]))
        cards = [Card(query, "Query", [folder_and_name], is_query=True)]
        for match, picture in zip(result.matches, pictures, strict=True):
            cards.append(_match_card(match, picture, next(explanations, None)))
        heading = isolated(file.name)
        if answer := verdict(result):
            heading += f": {answer}"
        rows.append(Row(heading, cards, also_possible(result)))

    note = about + _NOTE
    if with_keypoints:
        note += " Lines join the keypoints that match."
    if rerank:
        note += f" The matches are in the order of the re-ranker {rerank}."
    return gallery_page("Search results", note, rows, as_settings({"index": Path(index.name).name, **index.facts()}))
