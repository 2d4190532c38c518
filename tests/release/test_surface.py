"""What programs rely on: the API, the flags, the recipe keys and the pools' options.

A release may add lines to surface.txt, and never change or drop one. To write the file again:

    python -m tests.release.test_surface > tests/release/surface.txt
"""

import dataclasses
import inspect
from pathlib import Path

import kspd_retrieval as kr
from kspd_retrieval._cli import app
from kspd_retrieval._files import shipped
from kspd_retrieval._pooling import pool_options
from kspd_retrieval._training import Recipe
from kspd_retrieval._training.recipe import MetricLoss
from kspd_retrieval._training.recipe_files import flattened

# A keyword that a released function has gained gets a line of its own, so that the function's line stays.
LATER_KEYWORDS = {f"kr.Index.{name}": ["image_size"] for name in ("build", "rebuild")}
LATER_KEYWORDS |= {f"kr.Index.{name}": ["where", "exclude_self"] for name in ("query", "query_many", "search")}
LATER_KEYWORDS |= {"kr.Index.open": ["model"], "kr.train": ["data", "transform"]}


def signature(name, function):
    parameters = {key: p.replace(annotation=p.empty) for key, p in inspect.signature(function).parameters.items()}
    later = [parameters.pop(key) for key in LATER_KEYWORDS.get(name, [])]
    yield f"{name}{inspect.Signature(list(parameters.values()))}"
    yield from (f"{name} {parameter.kind.description} {parameter}" for parameter in later)


def api():
    for name in kr.__all__:
        value = getattr(kr, name)
        if dataclasses.is_dataclass(value):
            yield from (f"kr.{name}.{field.name}" for field in dataclasses.fields(value))
        elif value is kr.Index:
            methods = [method for method in vars(value) if not method.startswith("_")]
            for method in methods:
                yield from signature(f"kr.Index.{method}", getattr(value, method))
        elif value is kr.KSPDError:
            yield f"kr.{name}"
        else:
            yield from signature(f"kr.{name}", value)


def flags(command, words):
    for name in sorted(name for name in command if not name.startswith("-")):
        yield from flags(command[name], f"{words} {name}")
    if command.default_command:
        yield from (f"{words} {argument.name}" for argument in command.assemble_argument_collection())


def surface():
    yield from api()
    yield from flags(app, "kspd")
    yield from (f"recipe key {key} = {value!r}" for key, value in flattened(Recipe().model_dump()))
    yield from (f"recipe key loss.metric.NAME.{key} = {value!r}" for key, value in MetricLoss())
    yield from (f"{folder} {name}" for folder in ("recipes", "indexes") for name in shipped(folder))
    yield from (f"pool {name} {pool_options(name)}" for name in kr.list_pools())


def test_the_public_surface_is_as_released():
    assert list(surface()) == Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
