"""Turning a recipe into its phases: the first fit, head training, fine-tuning and the refit."""

from typing import Any

from torch import nn

from .._embedding import Cache, Runner, cached
from .._models import Name, trained_weights
from .checkpoints import FINE_TUNING, FIRST_FIT, HEAD_TRAINING, REFIT
from .examples import Examples
from .objective import Objective
from .phases import Descent, Fit, Phase
from .rates import learning_rates
from .recipe import Recipe

_PASSES_IN_A_STEP = 3  # A backward pass costs about two forward ones.


def _fine_tuned_weights(objective: Objective, recipe: Recipe) -> list[nn.Parameter]:
    """Every weight that the model uses, has a rate above 0, and is not in a frozen stage."""
    model = objective.model
    in_trained_stages = trained_weights(model.backbone, recipe.train.stage_count)
    frozen = set(model.backbone.parameters()) - set(in_trained_stages)
    frozen.update(model.idle_weights)
    rates = learning_rates(objective, recipe.train)
    return [weight for weight, rate in rates.items() if rate > 0 and weight not in frozen]


def _after_pools(objective: Objective, weights: list[nn.Parameter]) -> list[nn.Parameter]:
    """Those of `weights` that belong to the neck, the classifier or the metric losses."""
    model = objective.model
    after = {*model.neck.parameters(), *model.classifier.parameters()}
    after.update(objective.metrics.parameters())
    return [weight for weight in weights if weight in after]


def plan(
    recipe: Recipe,
    objective: Objective,
    examples: Examples,
    runner: Runner,
    descriptors: Cache | None = None,
) -> list[Phase]:
    """Returns the phases that have work to do, in order.

    Args:
        descriptors: A cache of descriptors, to share with other jobs that have the same backbone,
            pools, images and seed.
    """
    settings = recipe.train
    fine_tuned = _fine_tuned_weights(objective, recipe)
    head_weights = _after_pools(objective, fine_tuned)
    head_epochs = recipe.head_epochs if head_weights else 0
    epochs = settings.epochs if fine_tuned else 0

    # The pools are frozen until fine-tuning, so each view's descriptor can be computed just once.
    head_runner = runner
    if settings.cache and (head_epochs or descriptors is not None):
        names: list[Name] = ["descriptor"]
        if objective.model.joins_orders:
            names.append("orders")
        if descriptors is None:
            descriptors = Cache(runner.processes)
        head_runner = cached(runner, names, descriptors, len(examples.views))

    shared: dict[str, Any] = {"recipe": recipe, "examples": examples, "objective": objective}
    passes_in_a_fit = len(recipe.data.flips)
    first_fit = Fit(
        stage=FIRST_FIT,
        epochs=0,
        reads=head_runner,
        maps=runner,
        starts_pools=not settings.start_from,
        passes=passes_in_a_fit,
        **shared,
    )
    phases: list[Phase] = [first_fit]
    if head_epochs:
        is_cached = head_runner is not runner
        head_training = Descent(
            stage=HEAD_TRAINING,
            epochs=head_epochs,
            reads=head_runner,
            changes=head_weights,
            augments=False,
            passes=0 if is_cached else head_epochs,
            **shared,
        )
        phases.append(head_training)
    if epochs:
        fine_tuning = Descent(
            stage=FINE_TUNING,
            epochs=epochs,
            reads=runner,
            changes=fine_tuned,
            augments=True,
            passes=_PASSES_IN_A_STEP * epochs,
            **shared,
        )
        phases.append(fine_tuning)
    if epochs and settings.refit and recipe.model.embed_dim:
        # Fine-tuning changes the descriptors that the head was fitted to.
        refit = Fit(
            stage=REFIT,
            epochs=1,
            reads=runner,
            maps=runner,
            starts_pools=False,
            passes=passes_in_a_fit,
            **shared,
        )
        phases.append(refit)
    return phases
