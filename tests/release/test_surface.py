"""What the manual shows, and programs therefore rely on: the API, the commands, the recipe keys and the pools.

A change that breaks such a program needs an upgrade step in the changelog. To write surface.txt again:

    python -m tests.release.test_surface > tests/release/surface.txt
"""

import dataclasses
import inspect
from pathlib import Path

import kspd_retrieval as kr
from kspd_retrieval._files import shipped
from kspd_retrieval._pooling import pool_options
from kspd_retrieval._training import Recipe
from kspd_retrieval._training.recipe import MetricLoss
from kspd_retrieval._training.recipe_files import flattened
from tests.manual.reference import arguments_of, parameters_of, public_commands, public_objects


def surface():
    for name, value in public_objects():
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif value in (kr.Index, kr.KSPDError):  # Programs do not call these.
            yield name
        else:
            yield f"{name}{inspect.Signature(parameters_of(value))}"
    for words, command in public_commands():
        yield from (f"{words} {argument.name}" for argument in arguments_of(command))
    yield from (f"recipe key {key} = {value!r}" for key, value in flattened(Recipe().model_dump()))
    yield from (f"recipe key loss.metric.NAME.{key} = {value!r}" for key, value in MetricLoss())
    yield from (f"recipe {name}" for name in shipped("recipes"))
    yield from (f"preset {name}" for name in shipped("indexes"))
    yield from (f"pool {name} {pool_options(name)}" for name in kr.list_pools())


def test_the_public_surface_is_as_pinned():
    pinned = Path(__file__).with_name("surface.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(surface()) == pinned


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
