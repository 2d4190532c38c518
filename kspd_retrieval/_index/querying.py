"""From a user's queries to vectors, and from first results to re-ranked ones."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image
from torch import Tensor

from .._console import warn
from .._data import ImageSource, View, read_image
from .._embedding import Runner, join_rows, unit_vectors
from .._errors import KSPDError
from .._models import Name, Tensors
from .._search import rerank
from .catalogue import Catalogue
from .searcher import Ranking

Query = ImageSource | np.ndarray | Tensor
Box = tuple[float, float, float, float]


def is_vector(query: Query) -> bool:
    return isinstance(query, np.ndarray | Tensor | list | tuple)


def as_vectors(vectors: object, dim: int) -> np.ndarray:
    array = vectors.detach().float().cpu() if isinstance(vectors, Tensor) else vectors
    return unit_vectors(array, dim, "A query's vectors")


def cropped(image: Query, box: Box) -> Image.Image:
    """`box` is (left, top, right, bottom) in pixels of the upright picture. What lies outside it is cut off."""
    if is_vector(image):
        raise KSPDError("A box crops an image, and this query is a vector. Leave the box out.")
    picture = read_image(image)  # type: ignore[arg-type]
    if len(box) == 4 and np.isfinite(box).all():
        left, top, right, bottom = np.clip(box, 0, picture.size * 2).round().astype(int).tolist()
        if min(right - left, bottom - top) > 1:
            return picture.crop((left, top, right, bottom))
    raise KSPDError(
        f"The box {tuple(box)} holds none of this {picture.width} x {picture.height} picture. "
        "Give left, top, right and bottom, in pixels."
    )


def rereadable(query: Query) -> Query:
    """A stream can be read once, and a query may be read again."""
    return query.read() if hasattr(query, "read") else query


def embed_queries(runner: Runner, images: Sequence[ImageSource], with_maps: bool) -> Tensors:
    """The "embedding", and on request the backbone's outputs."""
    outputs: list[Name] = ["embedding", *runner.encoder.maps] if with_maps else ["embedding"]
    embedded = runner.collect([View(image) for image in images], outputs, "Embedding")
    for problem in embedded.problems:
        raise KSPDError(problem)
    return embedded.tensors


def _with_scores(ranking: Ranking, scored: Sequence[int], scores: np.ndarray) -> Ranking:
    ranking = list(ranking)
    for i, score in zip(scored, scores.tolist(), strict=True):
        ranking[i] = ranking[i][0], replace(ranking[i][1], rerank_score=score)
    return [ranking[i] for i in rerank.reordered(len(ranking), scored, scores)]


def by_vectors(catalogue: Catalogue, name: str, query: np.ndarray, ranking: Ranking) -> Ranking:
    # The work for reciprocal neighbours grows with the cube of their number, so a large k does not deepen them.
    scored = ranking[: rerank.depth_of(name)] if name == "reciprocal" else ranking
    rows = np.array([row for row, _ in scored])
    ascending, vectors = catalogue.vectors(rows)
    scores = rerank.BY_VECTORS[name](query, vectors[np.searchsorted(ascending, rows)])
    return _with_scores(ranking, range(len(rows)), scores)


def by_images(runner: Runner, name: str, query: Tensors, ranking: Ranking) -> Ranking:
    """`query` has the backbone's outputs, as a batch of one."""
    candidates = runner.collect([View(match.path) for _, match in ranking], runner.encoder.maps, "Re-ranking")
    for problem in candidates.problems:
        warn(f"{problem} It keeps its first-stage rank.")
    if not candidates.positions:
        return ranking
    cosines = np.array([ranking[i][1].score for i in candidates.positions])
    scores = rerank.by_local_descriptors(name, join_rows([query, candidates.tensors]), cosines)
    return _with_scores(ranking, candidates.positions, scores)
