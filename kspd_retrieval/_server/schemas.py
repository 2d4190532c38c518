"""What the API sends. The docstrings here are its OpenAPI descriptions."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from .._data import as_label
from .._files import box_of, file_of
from .._index import Item, Match
from .forms import MAX_TEXT


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, from_attributes=True)


def file_name(path: str) -> str:
    """With no folder, and as valid Unicode."""
    return as_label(PurePath(path).name) or ""


class StoredImage(Schema):
    id: str
    """`GET /v1/images/{id}` gives its picture."""
    path: str
    """The file's name, without its folders."""
    label: str | None
    meta: dict[str, str]
    """Its columns."""
    box: Sequence[int] | None = None
    """The part of the file that was embedded, if a table gave one: left, top, right and bottom."""

    @classmethod
    def of(cls, item: Item) -> Self:
        return cls(
            id=item.id,
            path=file_name(str(file_of(item.file))),
            label=item.label,
            meta=item.columns,
            box=box_of(item.file),
        )


class FoundImage(StoredImage):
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
        )


class Candidate(Schema):
    label: str
    probability: float


class Answer(Schema):
    query: str
    """The name of the file that was sent."""
    label: str | None
    """The best class. It is null if no image that was searched has a label."""
    probability: float
    """How often such an answer is right."""
    known: bool
    """False means "none of my classes, or too unsure to say". `label` is then only a guess."""
    confidence: float
    """The best class's share among the index's classes alone."""
    candidates: list[Candidate]
    matches: list[FoundImage]


class Explanation(Schema):
    """Two JPEG images as data URIs, lit where they carry their similarity."""

    query: str
    match: str


class Images(Schema):
    images: list[StoredImage]
    next: str | None
    """Give this as `after` to get the next page. It is null on the last."""


class Class(Schema):
    label: str
    count: int
    image: str | None
    """The id of one of its images."""


class Classes(Schema):
    total: int
    """How many classes match, on all pages."""
    classes: list[Class]


class Info(Schema):
    """As `kspd index info --json`. The last three are there once the index has labels."""

    count: int
    labels: int
    dim: int
    preset: str
    recall: float | None
    fingerprint: str
    format_version: int
    calibrated_on: str | None = None
    precision: float | None = None
    threshold: float | None = None


class NewLabel(Schema):
    label: str | None = Field(max_length=MAX_TEXT)
    """Null or an empty text takes the label away."""


class Health(Schema):
    status: str


class Refusal(Schema):
    detail: str
    """The cause, and the remedy."""
