"""The examples in the manual. Blocks of `sh`, `python`, `toml` and `csv` run in order, in one folder for each page.

A `console` block needs other hardware or data, so its `kspd` commands are only parsed.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from kspd_retrieval._cli import app
from kspd_retrieval._training import load_recipe, parse_overrides
from tests.photographs import write_classes, write_picture

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)(?: (\S+))?\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def commands(block):
    """The arguments of each `kspd` command. Launching has tests of its own, so here one process stands in."""
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if starts := [i for i, word in enumerate(words) if word == "kspd_retrieval" or (word == "kspd" and not i)]:
            yield words[starts[0] + 1 :]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for words in (words for kind, _, block in blocks(page) if kind == "console" for words in commands(block)):
        _, bound, _ = app.parse_args(words, exit_on_error=False)
        if words[0] in ("train", "compare"):
            load_recipe(words[1] if words[0] == "train" else "compare", parse_overrides(bound.args[1:]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"sh", "python"} & {kind for kind, *_ in blocks(page)}], ids=lambda p: p.name
)
def test_the_examples_run(page, kspd, run, pretrained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_classes(Path("photos"), 2, 5)
    write_classes(Path("more"), 3, 1, seed=1)
    write_picture(Path("query.jpg"), 1, 9)
    if "--out runs/photos" not in page.read_text(encoding="utf-8"):
        shutil.copytree(run, "runs/photos")
    variables = {}
    for kind, name, block in blocks(page):
        if name:
            Path(name).write_text(block, encoding="utf-8")
        elif kind == "python":
            exec(block, variables)
        elif kind == "sh":
            for words in commands(block):
                status, _, err = kspd(*words)
                assert status == 0, f"{words}: {err}"


def test_the_manual_names_every_recipe_key_and_pool():
    surface = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8")
    for page, pattern in (("recipes.md", r"^recipe key \w+\.(?:metric\.NAME\.)?(\w+)"), ("pools.md", r"^pool (\w+)")):
        words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text("utf-8")))))
        assert set(re.findall(pattern, surface, re.MULTILINE)) - words == set()
