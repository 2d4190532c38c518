"""Run the manual's examples on real photographs, and write what they print into the pages.

python -m tests.manual.refresh GroceryStoreDataset [PAGE ...]
"""

import sys
import tempfile
from difflib import SequenceMatcher
from pathlib import Path

from tests.manual.folders import prepare, write_examples
from tests.manual.pages import PAGES, blocks, run_page, shape_of

_FOLDER_IN_MANUAL = "/home/you"


def renewed(shown, printed):
    alike = [line for line in printed if shape_of(line) == shape_of(shown)]
    return max(alike, key=lambda line: SequenceMatcher(None, line, shown).ratio(), default=shown)


def refresh(page, folder):
    text = page.read_text(encoding="utf-8")
    for block, printed in reversed(run_page(page, folder)):
        lines = printed.replace(str(folder), _FOLDER_IN_MANUAL).splitlines()
        if "..." in block.code.splitlines():
            lines = [renewed(line, lines) for line in block.code.splitlines()]
        start, end = block.span
        text = text[:start] + "".join(f"{line.rstrip()}\n" for line in lines) + text[end:]
    page.write_text(text, encoding="utf-8")


def main(grocery, *pages):
    with tempfile.TemporaryDirectory() as scratch:
        examples = Path(scratch, "examples")
        if any(page.parent.name != "walkthroughs" for page in pages or PAGES):
            write_examples(grocery, examples)
        for page in pages or PAGES:
            if any(block.language == "text" for block in blocks(page)):
                print(page)
                refresh(page, prepare(page, Path(scratch, page.name).resolve(), grocery, examples))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
