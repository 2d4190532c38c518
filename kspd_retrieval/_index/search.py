"""The steps of a query before it is named: embedding it, searching the store, and re-ranking the matches."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from torch import Tensor

from .._console import warn
from .._data import ImageSource, Region, View, read_image
from .._embedding import Runner, join_rows, unit_vectors
from .._errors import KSPDError, RequestError, require_count, unknown
from .._files import absolute, digest_of
from .._models import Name, Tensors
from .._recognition import NEIGHBOURS
from .._search import rerank
from .classes import Classes
from .model import IndexModel
from .records import OWN_COLUMNS, Filter, Record
from .results import Match
from .store import Found, Settings, Store

MAX_K = 1_000_000
_SAME_IMAGE_COSINE = 0.9999  # From this cosine up, a match is taken to be the query itself.


@dataclass(frozen=True)
class Embedding:
    """A query that the caller has embedded, with the name of its model, and the file and box that it read."""

    model: str
    vector: np.ndarray
    content: bytes | None = None
    box: "Box | None" = None


class ModelChangedError(Exception):
    """The index was rebuilt with another model after an `Embedding` was computed."""


Query = ImageSource | np.ndarray | Tensor | Embedding

Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels of the picture after it has been turned upright."""


@dataclass(frozen=True)
class Request:
    """The checked options of `Index.query`. `only` combines its `label` and its `where`."""

    k: int
    only: Filter = Filter()  # noqa: RUF009 (it is frozen)
    one_per_label: bool = False
    rerank: str | None = None
    exclude_self: bool = False

    def __post_init__(self) -> None:
        require_count("k", self.k)
        if self.k > MAX_K:
            raise KSPDError(f"k is {self.k:,}, and the limit is {MAX_K:,}. Ask for fewer matches.")
        rerank.require_reranker(self.rerank)


def parse_box(text: str, name: str) -> Box:
    """Parse LEFT,TOP,RIGHT,BOTTOM. `name` is the option's name, for the error message."""
    try:
        left, top, right, bottom = map(float, text.strip(" []()").split(","))
    except ValueError:
        form = "LEFT,TOP,RIGHT,BOTTOM in pixels, such as 10,20,300,400"
        raise RequestError(f"{name} takes {form}, not {text!r}.") from None
    return left, top, right, bottom


def regions(image: Query, boxes: Iterable[Box]) -> list[Region]:
    """Read the image once, and return its region for each box. Boxes are clipped to the picture."""
    if _is_vector(image):
        raise KSPDError("A box crops an image, and this query is a vector. Leave the box out.")
    picture = read_image(image)  # type: ignore[arg-type]
    return [Region(picture, _in_pixels(box, *picture.size)) for box in boxes]


def _in_pixels(box: Box, width: int, height: int) -> tuple[int, int, int, int]:
    sides = np.array(box, object)
    if sides.shape != (4,) or not all(hasattr(side, "__float__") for side in sides):
        raise KSPDError(
            f"A box is four numbers, not {box!r}. `query` takes one box, and `query_boxes` takes a list of them."
        )
    sides = sides.astype(float)
    if np.isfinite(sides).all():
        left, top, right, bottom = np.clip(sides, 0, (width, height, width, height)).round().astype(int).tolist()
        if min(right - left, bottom - top) > 1:
            return left, top, right, bottom
    raise KSPDError(
        f"The box {tuple(box)} holds none of this {width} x {height} picture. "
        "Give left, top, right and bottom, in pixels."
    )


def rereadable(query: Query) -> Query:
    """Replace an open file with its bytes, since a query may have to be read more than once."""
    return query.read() if hasattr(query, "read") else query


def _is_vector(query: object) -> bool:
    return isinstance(query, np.ndarray | Tensor | list | tuple | Embedding)


def picture_of(query: Query) -> ImageSource | None:
    if isinstance(query, Embedding) and query.content:
        return query.content if query.box is None else regions(query.content, [query.box])[0]
    return None if _is_vector(query) else query  # type: ignore[return-value]


def as_vectors(vectors: object, dim: int) -> np.ndarray:
    """Check a user's vectors, and return them as an fp32 array of unit vectors, (n, dim)."""
    if isinstance(vectors, Tensor):
        vectors = vectors.detach().float().cpu()
    return unit_vectors(vectors, dim, "A query's vectors")


def _one_vector(query: object, settings: Settings) -> np.ndarray:
    if isinstance(query, Embedding):
        if query.model != settings.model:
            raise ModelChangedError
        query = query.vector
    vectors = as_vectors(query, settings.dim)
    if len(vectors) != 1:
        raise KSPDError(f"A query is one vector, not {len(vectors)}. For many, use `search`.")
    return vectors[0]


def embed(
    queries: Sequence[Query], model: IndexModel, settings: Settings, reranker: str | None = None
) -> tuple[np.ndarray, Tensors]:
    """Return the queries' unit vectors, (queries, dim), and their feature maps if the re-ranker needs those."""
    images = {i: query for i, query in enumerate(queries) if not _is_vector(query)}
    needs_maps = rerank.is_local(reranker)
    if (needs_maps or reranker == rerank.KEYPOINTS) and len(images) < len(queries):
        others = " or ".join(rerank.BY_VECTORS)
        raise KSPDError(f"The re-ranker {reranker} needs the query's picture, not its vector. Use {others}.")

    vectors = np.empty((len(queries), settings.dim), np.float32)
    for i, query in enumerate(queries):
        if i not in images:
            vectors[i] = _one_vector(query, settings)
    if not images:
        return vectors, {}
    runner = model.runner(settings.model)
    outputs: list[Name] = ["embedding", *(runner.encoder.maps if needs_maps else ())]
    embedded = runner.collect([View(image) for image in images.values()], outputs, "Embedding")  # type: ignore[arg-type]
    if embedded.problems:
        raise KSPDError(embedded.problems[0])
    maps = dict(embedded.tensors)
    vectors[list(images)] = unit_vectors(maps.pop("embedding").numpy(), settings.dim, "The images' embeddings")
    return vectors, maps


def records_of_files(store: Store, files: Sequence[object]) -> list[Record | None]:
    """Return the image that each path or file's content is in the index. It looks by path, and then by content."""
    paths = {i: str(absolute(file)) for i, file in enumerate(files) if isinstance(file, str | os.PathLike)}
    by_path = {record.path: record for record in store.find("path", set(paths.values())) if not record.removed}
    records = [by_path.get(paths.get(i, "")) for i in range(len(files))]
    digests = {}
    for i, file in enumerate(files):
        if records[i] is None and (i in paths or isinstance(file, bytes)):
            digests[i] = digest_of(file if isinstance(file, bytes) else Path(paths[i]))
    found = store.find("digest", set(filter(None, digests.values())))
    by_digest = {record.digest: record for record in reversed(found) if not record.removed}
    return [record or by_digest.get(digests.get(i)) for i, record in enumerate(records)]


def own_records(store: Store, origins: Sequence[object], vectors: np.ndarray) -> list[Record | None]:
    """Return the image that each query is in the index: by its file, or else by its embedding."""
    records = records_of_files(store, origins)
    if others := [i for i, record in enumerate(records) if record is None]:
        nearest = store.search(vectors[others], 1, Filter()).nearest
        ids = {others[i]: nearest.ids[i, 0] for i in np.nonzero(nearest.scores >= _SAME_IMAGE_COSINE)[0]}
        by_id = {record.id: record for record in store.find("id", set(ids.values()))}
        for i, id in ids.items():
            records[i] = by_id.get(id)
    return records


def search(store: Store, vectors: np.ndarray, request: Request, own: Sequence[Record | None]) -> tuple[Found, Found]:
    """Return each query's matches, which may be more than k, and the neighbours that name it.

    `own` has the image that each query must not match. It is empty if there are none.
    """
    spare = 1 if any(own) else 0
    depth = max(request.k, rerank.depth_of(request.rerank))
    if request.one_per_label:
        neighbours, matches, _ = store.search(vectors, NEIGHBOURS + spare, request.only, labels=depth + spare)
    else:
        matches, _, is_exact = store.search(vectors, max(depth, NEIGHBOURS) + spare, request.only)
        neighbours = matches
        if depth > NEIGHBOURS and not is_exact:  # A query's class must not depend on k.
            neighbours = store.search(vectors, NEIGHBOURS + spare, request.only).nearest

    if spare:
        own_ids = np.array([record.id if record else "" for record in own], object)[:, None]
        if request.one_per_label:
            _let_classmates_stand_in(store, vectors, request.only, matches, own_ids)
        matches, neighbours = (found.without(found.ids == own_ids) for found in (matches, neighbours))
    return matches.at(np.s_[:, :depth]), neighbours.at(np.s_[:, :NEIGHBOURS])


def _let_classmates_stand_in(store: Store, vectors: np.ndarray, only: Filter, best: Found, own_ids: np.ndarray) -> None:
    """Where a query's own image is the best of its label, put the next best there."""
    for query, rank in zip(*np.nonzero(best.ids == own_ids), strict=True):
        if (label := best.labels[query, rank]) is not None:
            classmates = store.search(vectors[[query]], 2, only.also("label", label)).nearest
            best.put((query, rank), classmates.without(classmates.ids == own_ids[query]).at((0, 0)))


def explain_why_none_pass(store: Store, only: Filter, classes: Classes) -> None:
    """Raise for a column that no image has. Only warn of such a value, as its images may have been removed."""
    columns = {*OWN_COLUMNS, *store.columns(), *classes.columns}
    for column, values, labels in only.conditions:
        if column not in columns:
            raise RequestError(str(unknown("column", column, columns)))
        if column == "id":
            known = {record.id for record in store.find("id", values) if not record.removed}
        else:
            known = set(store.class_sizes()) if column == "label" else store.columns(column) | classes.values(column)
        if values and not labels and known.isdisjoint(values):
            warn(str(unknown(column, values[0], known)))


def images_of(store: Store, matches: Sequence[Match]) -> list[Path | bytes]:
    """Return each match's image, or its path if it has been removed since."""
    records = {record.id: record for record in store.find("id", [match.id for match in matches])}
    return [store.image_of(records[match.id]) if match.id in records else Path(match.path) for match in matches]


def reordered(matches: list[Match], positions: Sequence[int], scores: np.ndarray) -> list[Match]:
    """Give the matches at `positions` these re-ranking scores, and sort them among themselves."""
    scored = list(matches)
    for i, score in zip(positions, scores.tolist(), strict=True):
        scored[i] = replace(matches[i], rerank_score=score)
    return [scored[i] for i in rerank.reordered(len(matches), positions, scores)]


def rerank_by_vectors(store: Store, name: str, query: np.ndarray, matches: list[Match]) -> list[Match]:
    # The cost of `reciprocal` grows with the cube of the number of candidates, so a large k does not add any.
    candidates = matches[: rerank.depth_of(name)] if name == "reciprocal" else matches
    scores = rerank.BY_VECTORS[name](query, store.vectors([match.id for match in candidates]))
    return reordered(matches, range(len(candidates)), scores)


def rerank_by_maps(store: Store, runner: Runner, name: str, query: Tensors, matches: list[Match]) -> list[Match]:
    """Read and encode each match's image again. `query` has the query's feature maps, as a batch of one."""
    candidates = runner.collect(list(map(View, images_of(store, matches))), runner.encoder.maps, "Re-ranking")
    for problem in candidates.problems:
        warn(f"{problem} This match is not re-ranked, and keeps its rank.")
    if not candidates.positions:
        return matches
    cosines = np.array([matches[i].score for i in candidates.positions])
    scores = rerank.by_local_descriptors(name, join_rows([query, candidates.tensors]), cosines)
    return reordered(matches, candidates.positions, scores)
