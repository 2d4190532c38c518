"""The arguments and the output that the commands have in common."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from .._console import is_main, printable, say
from .._errors import KSPDError
from .._files import absolute, require_writable, write_text

if TYPE_CHECKING:
    from .. import _data

_MODEL = "The folder of a run, a saved model or an index. It may also be hf-hub:ORG/NAME, or a timm backbone's name."
_DATA = "A folder of images (any sub-folders are the labels), a CSV table, a benchmark's layout, or one image."
_RERANK = "Reorder the first matches with a re-ranker: reciprocal, qe, patches, keypoints, sum, mmd or emd."
_DROP_COPIES = (
    "Leave exact copies of training or gallery images out of the figures. That is the default, except for a "
    "benchmark's official layout. --keep-copies measures them."
)
_IMAGE_SIZE = (
    "When --model is a timm backbone: the side of its input in pixels, or HEIGHTxWIDTH. "
    "The default suits the backbone and the shapes of the images."
)

Model = Annotated[str, Parameter(help=_MODEL)]
Data = Annotated[str, Parameter(help=_DATA)]
Folder = Annotated[str, Parameter(name="INDEX", help="The index's folder, or milvus://HOST:PORT/NAME.")]
IndexModel = Annotated[str | None, Parameter(help="Only for an index in Milvus: the model that it was built with.")]
Split = Annotated[str | None, Parameter(help="Use only this split of DATA: train, val, test, query or gallery.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda, cuda:N or mps. The default is a GPU if there is one.")]
ImageSize = Annotated[str | None, Parameter(help=_IMAGE_SIZE)]
DropCopies = Annotated[bool | None, Parameter(negative="--keep-copies", help=_DROP_COPIES)]
Json = Annotated[bool, Parameter(help="Print the results as JSON.")]
Html = Annotated[str | None, Parameter(help="Also write the results, with pictures, to this HTML file.")]
Rerank = Annotated[str | None, Parameter(help=_RERANK)]


@Parameter(name="*")
@dataclass(frozen=True)
class Reading:
    """How to read DATA.

    Args:
        column: Choose a table's column for the path, label, split, id or scene, as in label=breed. Can be repeated.
        depth: How many levels of folders make up a label, or all. The default is 1.
    """

    column: list[str] | None = None
    depth: int | Literal["all"] | None = None

    def of(self, root: str, drop_copies: bool | None = None) -> "_data.Data":
        from .._data import Data

        columns = {}
        for choice in self.column or []:
            if "=" not in choice:
                raise KSPDError(f"--column takes ROLE=NAME, such as label=breed, not {choice!r}.")
            role, name = choice.split("=", 1)
            columns[role.strip().lower()] = name.strip()
        return Data(root, columns, self.depth, drop_copies)

    def as_settings(self, drop_copies: bool | None) -> dict[str, Any]:
        """The same choices as a recipe's keys."""
        from .._training import with_data

        settings = with_data({}, self.of(".", drop_copies))
        return {key: value for key, value in settings.items() if key != "data.root"}


AS_USUAL = Reading()


def show(text: str) -> None:
    if is_main():
        print(printable(text))


def show_json(document: object) -> None:
    show(json.dumps(document, indent=2))


def page_writer(html: str | None) -> Callable[[Callable[[], str]], None]:
    """Check the path of --html now, and return a function that writes the page after the work.

    The name must end in .html, so that an earlier page may be overwritten but no other file.
    """
    if html is not None:
        if Path(html).suffix.lower() not in (".html", ".htm") or Path(html).is_dir():
            raise KSPDError(f"--html takes the name of a page, such as results.html, not {html}.")
        require_writable(absolute(html))

    def write(page: Callable[[], str]) -> None:
        if html is not None and is_main():
            write_text(absolute(html), page())
            say(f"Wrote {html}.")

    return write


def size_in(text: str | None) -> int | tuple[int, int] | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"([0-9]+)(?:[xX]([0-9]+))?", text)):
        raise KSPDError(
            f"--image-size takes pixels, such as 224, or a height and a width, such as 256x128, not {text!r}."
        )
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])
