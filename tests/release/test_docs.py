"""The manual: its links lead somewhere, its examples run, and its reference is complete and current."""

import doctest
import inspect
import re
import shutil
from pathlib import Path

import pytest

import kspd_retrieval as kr
from kspd_retrieval._cli import app
from kspd_retrieval._pooling import registry
from kspd_retrieval._training import load_recipe, losses, parse_overrides
from tests.manual import reference
from tests.manual.folders import prepare, write_examples, write_stand_in
from tests.manual.pages import PAGES, ROOT, blocks, kspd_arguments, missing_from, run_page

PUBLIC = dict(reference.public_objects())


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture(scope="module")
def grocery(tmp_path_factory):
    return write_stand_in(tmp_path_factory.mktemp("grocery"))


@pytest.fixture(scope="module")
def examples(grocery, pretrained, tmp_path_factory):
    return write_examples(grocery, tmp_path_factory.mktemp("examples"))


@pytest.fixture
def reader(tmp_path):
    """The path of a folder to work in. It is deleted afterwards, since all of them would take many gigabytes."""
    yield tmp_path / "reader"
    shutil.rmtree(tmp_path / "reader", ignore_errors=True)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_commands_parse(page):
    """`make docs` checks the links' anchors too."""
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for block in blocks(page):
        assert block.code.strip(), "An output is missing. Run tests.manual.refresh."
        for words in kspd_arguments(block.code) if block.language == "console" else ():
            _, bound, _ = app.parse_args(words, exit_on_error=False)
            if words[0] in ("train", "compare"):
                load_recipe(words[1] if words[0] == "train" else "compare", parse_overrides(bound.args[1:]))


def test_an_output_may_differ_from_its_page_only_in_figures():
    shown = "Read /home/you/more: 6 images.\n...\nrecall@1  75.0%  Pink-Lady"
    assert missing_from("Read /tmp/x: 1,200 images.\nOther words\nrecall@1 9.5% Royal-Gala", shown) == []
    assert missing_from("Read /tmp/x: 6 images.\nrecall@2  75.0%  Pink-Lady", shown) == shown.splitlines()[2:]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if any(block.runs for block in blocks(page))], ids=name_of)
def test_the_examples_print_what_their_page_shows(page, grocery, examples, reader):
    for shown, printed in run_page(page, prepare(page, reader, grocery, examples)):
        assert missing_from(printed, shown.code) == [], printed


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if ">>>" in inspect.getdoc(value)])
def test_the_docstrings_examples_run(name, examples, reader, monkeypatch):
    monkeypatch.chdir(shutil.copytree(examples, reader))
    for names in (registry._POOLS, losses._LOSSES):  # What an example registers must not reach other tests.
        monkeypatch.setattr(names, "_added", dict(names._added))
    variables = {}
    exec(reference.SETUP, variables)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), variables, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_reference_is_current_and_has_every_public_name():
    assert {f"kr.{name}" for name in kr.__all__} <= PUBLIC.keys()
    stale = [name_of(page) for page, text in reference.pages().items() if page.read_text(encoding="utf-8") != text]
    assert stale == [], "Run `make reference`."


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_explains_its_arguments_and_result_and_has_an_example(name):
    docstring = reference.docstring_of(PUBLIC[name])
    described = {item.arg_name for item in docstring.params}
    borrowed = re.search(r"arguments are those of `(\w+)`", inspect.getdoc(PUBLIC[name]))
    if borrowed:
        lender = PUBLIC[f"{name.rpartition('.')[0]}.{borrowed[1]}"]
        described |= {item.arg_name for item in reference.docstring_of(lender).params}
    assert {parameter.name for parameter in reference.parameters_of(PUBLIC[name])} <= described
    if not inspect.isclass(PUBLIC[name]):
        assert (docstring.returns is None) == (PUBLIC[name].__annotations__["return"] is None)
    assert docstring.examples or name.startswith("kr.Pool.")  # The class's example shows its methods.


def test_the_manual_names_every_recipe_key_and_pool():
    surface = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8")
    for page, pattern in (("recipes.md", r"^recipe key \w+\.(?:metric\.NAME\.)?(\w+)"), ("pools.md", r"^pool (\w+)")):
        words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text("utf-8")))))
        assert set(re.findall(pattern, surface, re.MULTILINE)) - words == set()
