"""Defines the API's JSON bodies. The docstrings here become its OpenAPI descriptions."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from .._data import COPIES, as_text
from .._errors import RequestError
from .._files import box_of, file_of
from .._index import Match, Record, Result
from .forms import MAX_COLUMNS, MAX_TEXT


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)


class Request(Schema):
    """A body whose unknown keys are refused, and not ignored."""

    model_config = ConfigDict(extra="forbid")


Text = Annotated[str, Field(max_length=MAX_TEXT)]
Columns = Annotated[dict[Text, Text | None], Field(max_length=MAX_COLUMNS)]


def file_name(path: str) -> str:
    """Return a file's name without its folders, as valid Unicode."""
    return as_text(PurePath(path).name)


class StoredImage(Schema):
    """An image in the index."""

    id: str
    """`GET /v1/images/{id}` returns its thumbnail."""
    path: str
    """The file's name, without its folders."""
    label: str | None
    meta: dict[str, str]
    """Its other columns, which `where` can filter on."""
    box: Sequence[int] | None = None
    """The box that was embedded, if a table set one: left, top, right and bottom, in pixels."""
    is_copy: bool
    """Whether it is the index's own copy of an added photograph, whose file's name says nothing."""

    @classmethod
    def of(cls, record: Record) -> Self:
        path = record.path or str(record.picture)
        name = file_name(str(file_of(path)))
        return cls(
            id=record.id,
            path=name,
            label=record.label,
            meta=dict(record.meta),
            box=box_of(path),
            is_copy=not record.path,
        )


class FoundImage(StoredImage):
    """An image in the index that matches a query."""

    score: float
    """The cosine between its embedding and the query's."""

    @classmethod
    def of_match(cls, match: Match) -> Self:
        return cls(
            id=match.id,
            path=file_name(match.path),
            label=match.label,
            meta=dict(match.meta),
            score=match.score,
            box=match.box,
            is_copy=PurePath(match.path).parent.name == COPIES,
        )


class Candidate(Schema):
    """A class that the query may belong to."""

    label: str
    probability: float
    meta: dict[str, str] = {}
    """The class's columns."""


class Sighting(Schema):
    """Where keypoints found a stored image in the query. A point is x and y."""

    id: str
    """The stored image."""
    support: float
    """How much of its object looks the same in the query, from 0 to 1."""
    outline: list[tuple[float, float]]
    """The object's four corners, in pixels of the upright query."""
    points: list[tuple[float, float]]
    """The keypoints that match, in the same pixels."""
    stored_points: list[tuple[float, float]]
    """Their partners in the stored image, as fractions of its width and height."""


class Answer(Schema):
    """The class of a query, and its nearest images."""

    query: str
    """The name of the file that was sent, or the number of the vector."""
    label: str | None
    """The best class. It is null if no image that was searched has a label."""
    probability: float
    """The estimated probability that `label` is right."""
    known: bool
    """False if the query seems to be of no known class, or the answer is too unsure.

    `label` is then only a guess.
    """
    confidence: float
    """The probability of `label`, assuming that the query belongs to one of the index's classes."""
    candidates: list[Candidate]
    """The likeliest classes, the best first."""
    matches: list[FoundImage]
    """The nearest images, the best first."""
    box: Sequence[int] | None
    """Where keypoints found `label` in the query: left, top, right and bottom, in pixels. Null if they did not."""
    sighting: Sighting | None
    meta: dict[str, str]
    """The columns of the class `label`."""

    @classmethod
    def of(cls, query: str, result: Result) -> Self:
        own = {name: getattr(result, name) for name in cls.model_fields if name not in ("query", "matches")}
        return cls(query=query, matches=list(map(FoundImage.of_match, result.matches)), **own)


class Vectors(Request):
    vectors: list[list[float]] = Field(min_length=1, max_length=256)
    k: int = Field(10, ge=1, le=100)
    where: dict[Text, Text | list[Text]] = Field({}, max_length=MAX_COLUMNS)
    one_per_label: bool = False


class Explanation(Schema):
    """Two JPEG images as data URIs, with the regions that make them similar highlighted."""

    query: str
    match: str


class Images(Schema):
    images: list[StoredImage]
    next: str | None
    """Give this as `after` to get the next page. It is null on the last page."""


class Class(Schema):
    label: str
    count: int
    image: str | None
    """The id of one of its images."""
    meta: dict[str, str]
    former_labels: list[str]


class ClassChange(Request):
    label: Text | None = None
    """Its new label."""
    meta: Columns = {}
    """The columns to set. Null or an empty string takes one away."""


class Count(Schema):
    count: int


class Change(Schema):
    """One entry of the history."""

    id: str
    time: str
    origin: str
    action: str
    description: str
    images: int
    undoes: str | None
    """The id of the change that it took back, if it did."""
    undone: bool


class History(Schema):
    total: int
    changes: list[Change]


class Undoing(Request):
    change: Text | None = None
    """Its id. The default is the last change that is not undone, whoever made it."""


class Retraining(Request):
    recipe: Text | None = None
    """The name of a built-in recipe. By default the head is fitted again."""


class Job(Schema):
    action: str | None
    state: Literal["idle", "running", "done", "failed"]
    outcome: dict[str, Any] | None = None
    """What `kspd index retrain --json` printed."""
    detail: str | None = None


class KeptQuery(Schema):
    """`GET /v1/queries/{id}` returns its picture. `label` is what the index then took it for."""

    id: str
    time: datetime
    label: str | None
    probability: float
    known: bool
    is_sampled: bool
    """Whether it is of the random sample, whose labels calibrate the index."""


class KeptQueries(Schema):
    days: float | None
    """For how long the server keeps a query, or null if it keeps none."""
    total: int
    """How many groups there are, on all pages."""
    groups: list[list[KeptQuery]]


class QueryIds(Request):
    ids: list[Text] = Field(min_length=1, max_length=100)


class QueryLabel(QueryIds):
    label: Text


class Labelled(Schema):
    images: list[str]
    """The ids that the queries have in the index."""


class Classes(Schema):
    total: int
    """How many classes match, on all pages."""
    classes: list[Class]


class Expected(Schema):
    """What was measured on held-out scenes, or on synthetic views. A figure is null if nothing could be measured."""

    top1: float | None
    precision: float | None
    answered: float | None
    intervals: dict[str, list[float]]
    """The two ends of each figure's 95% interval."""
    images: int
    scenes: int
    reachable: dict[str, float] | None
    """If the precision that was asked for cannot be reached: the highest `precision`, and the share `answered`."""


class Info(Schema):
    """The same facts as `kspd index info --json` prints.

    The fields from `keypoints` on are present only if the index has labels.
    """

    count: int
    missing: int
    """How many of the images have lost their files."""
    missing_files: list[str]
    """The names of up to 100 of those."""
    labels: int
    dim: int
    preset: str
    recall: float | None
    fingerprint: str
    format_version: int
    keypoints: bool | None = None
    """Whether they verify every answer."""
    calibrated_on: str | None = None
    """One of "held-out images", "own images", "synthetic views" or "too few images"."""
    precision: float | None = None
    """The precision that was asked for."""
    threshold: float | None = None
    expected: Expected | None = None


class ImageChange(Request):
    label: Text | None = None
    """The new label. Null or an empty string takes the label away. If the key is left out, the label stays."""
    meta: Columns = {}
    """The columns to set. Null or an empty string takes one away."""

    @property
    def given(self) -> dict[str, str | None]:
        if any(name.strip() in ("", "id", "label") for name in self.meta):
            raise RequestError("meta takes columns with names other than id and label.")
        if not (given := self.meta | ({"label": self.label} if "label" in self.model_fields_set else {})):
            raise RequestError("Give `label` or `meta`.")
        return given


class ImageIds(Request):
    ids: list[str] = Field(min_length=1, max_length=10_000)


class ImagesChange(ImageChange, ImageIds):
    pass


class Session(Schema):
    may: str
    """What the request's token allows: "search", "read" or "change"."""
    keeps_queries: bool


class Health(Schema):
    status: str


class Refusal(Schema):
    detail: str
    """A message with the cause and the remedy."""
