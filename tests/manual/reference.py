"""Write docs/reference/ from the docstrings and the commands' help. Run it with `make reference`.

The pages are kept in the repository, so that they can be read without building the site.
"""

import inspect
import textwrap

from docstring_parser import Style, parse

import kspd_retrieval as kr
from kspd_retrieval._cli import app
from kspd_retrieval._pooling.registry import _BUILT_IN
from tests.manual.pages import ROOT

_GENERATED = "<!-- `make reference` writes this page from the source. Do not edit it. -->"
_SECTIONS = {
    "Training and measuring": ["train", "evaluate", "Data"],
    "Searching": ["Index", "Result", "Match", "Candidate", "Sighting"],
    "Models": ["swap_pool", "fit_head", "save_model", "load_model"],
    "Pools": ["create_pool", "list_pools", "KSPDPool"],
    "Extending": ["Pool", "register_pool", "register_loss"],
    "Matrix functions": ["matrix_power", "matrix_log"],
    "Similarities between feature maps": ["match_kernel", "mmd", "emd", "match_keypoints"],
    "Errors": ["KSPDError"],
}
_METHODS_OF_A_POOL = ["set_size", "aggregate", "normalize", "fit", "initialize"]

_ABOUT_PYTHON = """\
[DATA and MODEL](../concepts.md#data-model-and-index) stand for the ways to name images and models. The examples use
[the manual's example files](../index.md#the-examples), and start from these lines:"""
SETUP = """\
from pathlib import Path

import timm
import torch
from PIL import Image

import kspd_retrieval as kr

index = kr.Index.open("indexes/photos")"""
_ABOUT_POOLS = """\
This page has each pool's formula and options. [Pools](../pools.md) says which to choose. Set an option as an argument
of `kr.create_pool`, or in a recipe as `model.pool_options.NAME`.

The heads `tuned` and `joined` change two defaults of `kspd` and `cov`: `reduce_to` is 128, and `softness` is 0.8.
The head `paper` sets their `reduce_to` to 512.

| notation | means |
| --- | --- |
| local descriptor | The vector at one position of the feature map. |
| `⟨x, y⟩`, `x ⊗ y`, `x ⊙ y` | The inner product, the outer product, and the element-wise product. |
| signed square root | `sign(z) · sqrt(abs(z))`, for each value. |
| sketch | A short random projection that preserves inner products on average. |"""
_ABOUT_COMMANDS = """\
Every command shows this same text with `--help`. [How kspd works](../concepts.md) defines the words, and says what
[DATA, MODEL and INDEX](../concepts.md#data-model-and-index) can be. [Formats](../formats.md#output-for-programs) lists
the JSON keys and the exit statuses."""


def public_objects():
    """Each public function, class and method, with its full name."""
    for name in (name for names in _SECTIONS.values() for name in names):
        value = getattr(kr, name)
        yield f"kr.{name}", value
        methods = []
        if value is kr.Pool:
            methods = _METHODS_OF_A_POOL
        elif value in (kr.Index, kr.Result):
            methods = [method for method in vars(value) if method[0] != "_" and callable(getattr(value, method))]
        for method in methods:
            yield f"kr.{name}.{method}", getattr(value, method)


def docstring_of(value):
    return parse(inspect.getdoc(value) or "", Style.GOOGLE)


def parameters_of(value):
    """The parameters, without `self` and without annotations, whose aliases would mean nothing to a reader."""
    if value is kr.KSPDError:
        return []
    parameters = inspect.signature(value).parameters.values()
    return [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]


def _one_line(text):
    return " ".join(text.split())


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(_one_line(cell).replace("|", r"\|") for cell in line) + " |" for line in lines)


def _description(value):
    """A docstring's text before its first section. It keeps the indentation of formulas."""
    text = inspect.getdoc(value)
    for section in ("Args", "Attributes", "Returns", "Raises", "Example"):
        text = text.partition(f"\n\n{section}:\n")[0]
    return text


def _python_entry(name, value):
    docstring = docstring_of(value)
    yield f"{'#' * (2 + name.count('.'))} {name}"
    has_attributes = any(item.args[0] == "attribute" for item in docstring.params)
    if not has_attributes and value is not kr.KSPDError:
        signature = str(inspect.Signature(parameters_of(value))).replace("<factory>", "{}")
        yield textwrap.fill(name + signature, 100, initial_indent=" " * 4, subsequent_indent=" " * 8)
    yield _description(value)
    if docstring.params:
        rows = [[f"`{item.arg_name}`", item.description] for item in docstring.params]
        yield _table(["attribute" if has_attributes else "argument", "description"], rows)
    if docstring.returns:
        yield f"**Returns.** {_one_line(docstring.returns.description)}"
    for error in docstring.raises:
        yield f"**Raises `{error.type_name}`.** {_one_line(error.description)}"
    for example in docstring.examples:
        yield f"```pycon\n{example.description}\n```"


def python_page():
    yield from ["# Python API", _ABOUT_PYTHON, f"```py\n{SETUP}\n```"]
    section_of = {f"kr.{names[0]}": section for section, names in _SECTIONS.items()}
    for name, value in public_objects():
        if name in section_of:
            yield f"## {section_of[name]}"
        yield from _python_entry(name, value)


def pools_page():
    yield from ["# Pool options", _ABOUT_POOLS]
    for name, pool in sorted(_BUILT_IN.items()):
        yield from [f"## {name}", _description(pool)]
        described = {item.arg_name: item.description for item in docstring_of(pool).params}
        options = [option for option in parameters_of(pool) if option.kind is option.KEYWORD_ONLY]
        if options:
            rows = [[f"`{option.name}`", f"`{option.default!r}`", described[option.name]] for option in options]
            yield _table(["option", "default", "description"], rows)


def public_commands(command=app, words="kspd"):
    """Each command, with the words that call it."""
    if command.default_command:
        yield words, command
    for name in command:
        if not name.startswith("-"):
            yield from public_commands(command[name], f"{words} {name}")


def arguments_of(command):
    """The arguments and options that a command's help shows."""
    collection = command.assemble_argument_collection(parse_docstring=True)
    return [argument for argument in collection if argument.show and not argument.children]


def _usage(argument):
    """How an argument appears in a command's first line. Optional flags do not."""
    if argument.name.startswith("-"):
        return f"{argument.name} PATH" if argument.required else None
    if argument.is_var_positional():
        return f"[{argument.name} ...]"
    return argument.name if argument.required else f"[{argument.name}]"


def _help(argument):
    default = argument.field_info.default
    if default and default is not argument.field_info.empty:
        return f"{argument.parameter.help} The default is {default}."
    return argument.parameter.help


def commands_page():
    yield from ["# Commands", _ABOUT_COMMANDS]
    for words, command in public_commands():
        arguments = arguments_of(command)
        usage = " ".join(filter(None, [words, *map(_usage, arguments)]))
        yield from [f"## {words}", f"    {usage}", _description(command.default_command)]
        yield _table(["argument", "description"], [[f"`{argument.name}`", _help(argument)] for argument in arguments])


def pages():
    """The text of each page, by its path."""
    written = {"python.md": python_page(), "pools.md": pools_page(), "commands.md": commands_page()}
    return {ROOT / "docs/reference" / name: "\n\n".join([_GENERATED, *parts]) + "\n" for name, parts in written.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
