"""A recipe as a list of phases: fit the head, train the head, train everything, and fit the head again."""

from typing import Any

from torch import nn

from .._embedding import Cache, Runner, cached
from .._models import Name, trained_weights
from .examples import Examples
from .objective import Objective
from .phases import Descent, Fit, Phase
from .rates import learning_rates
from .recipe import Recipe

_PASSES_IN_A_STEP = 3  # A backward pass costs about two forward ones.


def _trained(objective: Objective, recipe: Recipe) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The weights of stage one, which follow the pools, and of stage two, all but the backbone's frozen front."""
    model = objective.model
    front = set(model.backbone.parameters()) - set(trained_weights(model.backbone, recipe.train.stage_count))
    front.update(model.idle_weights)
    rates = learning_rates(objective, recipe.train)
    everything = [parameter for parameter, rate in rates.items() if rate > 0 and parameter not in front]
    head = {p for module in (model.neck, model.classifier, objective.metrics) for p in module.parameters()}
    return [parameter for parameter in everything if parameter in head], everything


def plan(
    recipe: Recipe, objective: Objective, examples: Examples, runner: Runner, descriptors: Cache | None = None
) -> list[Phase]:
    """The phases that have work to do.

    Args:
        descriptors: Those of an earlier run that had the same backbone, pools, images and seed.
    """
    settings, flips = recipe.train, len(recipe.data.flips)
    of_head, everything = _trained(objective, recipe)
    head_epochs = settings.head_epochs if of_head else 0
    epochs = settings.epochs if everything else 0

    frozen = runner  # Until stage two the pools are frozen, so each view needs describing only once.
    if settings.cache and head_epochs:
        names: list[Name] = ["descriptor", "orders"] if objective.model.joins_orders else ["descriptor"]
        cache = Cache(runner.processes) if descriptors is None else descriptors
        frozen = cached(runner, names, cache, len(examples.views))

    run: dict[str, Any] = {"recipe": recipe, "examples": examples, "objective": objective}
    phases: list[Phase] = [Fit(stage=0, epochs=0, reads=frozen, maps=runner, starts_pools=True, passes=flips, **run)]
    if head_epochs:
        passes = head_epochs if frozen is runner else 0
        phases.append(
            Descent(stage=1, epochs=head_epochs, reads=frozen, changes=of_head, augments=False, passes=passes, **run)
        )
    if epochs:
        passes = _PASSES_IN_A_STEP * epochs
        phases.append(
            Descent(stage=2, epochs=epochs, reads=runner, changes=everything, augments=True, passes=passes, **run)
        )
    if epochs and settings.refit and recipe.model.embed_dim:
        # The backbone has moved away from the descriptors that the head was fitted to.
        phases.append(Fit(stage=3, epochs=1, reads=runner, maps=runner, starts_pools=False, passes=flips, **run))
    return phases
