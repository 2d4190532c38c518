"""The arguments and the output that the commands have in common."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from .._console import is_main, say
from .._errors import KSPDError
from .._files import absolute, require_writable, write_text

if TYPE_CHECKING:
    from .. import _data

Model = Annotated[
    str, Parameter(help="The folder of a run, a saved model or an index; hf-hub:ORG/NAME; or a timm backbone's name.")
]
Data = Annotated[
    str, Parameter(help="A folder of images (sub-folders are labels), a CSV table, a benchmark's layout, or one image.")
]
Folder = Annotated[str, Parameter(name="INDEX", help="The index's folder, or milvus://HOST:PORT/NAME.")]
IndexModel = Annotated[str | None, Parameter(help="For an index in Milvus: the model that it was built with.")]
Split = Annotated[str | None, Parameter(help="Use only this split of DATA: train, val, test, query or gallery.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda, cuda:N or mps. The default is a GPU if there is one.")]
ImageSize = Annotated[int | None, Parameter(help="The side in pixels at which a backbone sees the images.")]
Json = Annotated[bool, Parameter(help="Print one JSON document.")]
Html = Annotated[str | None, Parameter(help="Also write the results as one page with pictures.")]
Rerank = Annotated[
    str | None, Parameter(help="Order the first results again: reciprocal, qe, patches, keypoints, sum, mmd or emd.")
]


@Parameter(name="*")
@dataclass(frozen=True)
class Reading:
    """How to read DATA.

    Args:
        column: ROLE=NAME: a table's column for the path, label, split or id. It may be repeated.
        depth: How many folders on the way to an image make its label, or all. The default is the first.
        drop_copies: Leave out of the figures the images that are identical to training or gallery images.
    """

    column: list[str] | None = None
    depth: int | Literal["all"] | None = None
    drop_copies: bool = False

    def of(self, root: str) -> "_data.Data":
        from .._data import Data

        if wrong := [choice for choice in self.column or [] if "=" not in choice]:
            raise KSPDError(f"--column takes ROLE=NAME, such as label=breed, not {wrong[0]!r}.")
        columns = {role.strip().lower(): name.strip() for role, name in (c.split("=", 1) for c in self.column or [])}
        return Data(root, columns, self.depth, self.drop_copies)

    def as_settings(self) -> dict[str, Any]:
        """The same choices as a recipe's keys."""
        from .._training import with_data

        return {key: value for key, value in with_data({}, self.of(".")).items() if key != "data.root"}


AS_USUAL = Reading()


def show(text: str) -> None:
    if is_main():
        print(text)


def show_json(document: object) -> None:
    show(json.dumps(document, indent=2))


def show_metrics(metrics: Mapping[str, float]) -> None:
    from .._reports import aligned, figure

    if metrics:
        show(aligned([[name, figure(value)] for name, value in metrics.items()]))


def page_writer(html: str | None) -> Callable[[Callable[[], str]], None]:
    """Checks the page's place before the work. An earlier page gives way, and no other kind of file."""
    if html is not None:
        if Path(html).suffix.lower() not in (".html", ".htm") or Path(html).is_dir():
            raise KSPDError(f"--html takes the name of a page, such as results.html, not {html}.")
        require_writable(absolute(html))

    def write(page: Callable[[], str]) -> None:
        if html is not None and is_main():
            write_text(absolute(html), page())
            say(f"Wrote {html}.")

    return write
