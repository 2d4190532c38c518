"""The arguments and the output that the commands have in common."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from .._console import is_main, say
from .._errors import KSPDError
from .._files import absolute, require_writable, write_text

Model = Annotated[
    str, Parameter(help="The folder of a run, a saved model or an index; hf-hub:ORG/NAME; or a timm backbone's name.")
]
Data = Annotated[
    str, Parameter(help="A folder of images (sub-folders are labels), a CSV table, a benchmark's layout, or one image.")
]
Folder = Annotated[str, Parameter(name="INDEX", help="The index's folder, or milvus://HOST:PORT/NAME.")]
IndexModel = Annotated[str | None, Parameter(help="For an index in Milvus: the model that it was built with.")]
Split = Annotated[str | None, Parameter(help="Use only this split of DATA: train, val or test.")]
Device = Annotated[str | None, Parameter(help="cpu, cuda, cuda:N or mps. The default is a GPU if there is one.")]
ImageSize = Annotated[int | None, Parameter(help="The side in pixels at which a backbone sees the images.")]
Json = Annotated[bool, Parameter(help="Print one JSON document.")]
Html = Annotated[str | None, Parameter(help="Also write the results as one page with pictures.")]
Rerank = Annotated[
    str | None, Parameter(help="Order the first results again: reciprocal, qe, patches, keypoints, sum, mmd or emd.")
]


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
