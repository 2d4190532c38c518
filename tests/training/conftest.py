import itertools

import pytest

from kspd_retrieval._distributed import Processes
from kspd_retrieval._training import Job, load_recipe, read_splits
from kspd_retrieval._training.objective import Objective
from tests.photographs import TINY, TINY_KSPD


@pytest.fixture
def job_of(lookalikes):
    """Makes a job that has no folder, and by default no refit."""

    def make(settings):
        tiny = TINY if "model.pool" in settings else TINY_KSPD
        recipe = load_recipe("cpu", tiny | {"data.root": lookalikes, "train.refit": False} | settings)
        return Job(recipe, read_splits(recipe), Processes.single("cpu"))

    return make


@pytest.fixture
def trained(job_of):
    """Trains such a job, and returns the model and the history."""

    def train(settings):
        job = job_of(settings)
        return job.model, job.run()

    return train


@pytest.fixture
def at_step(monkeypatch):
    """Has `action` called once, with the loss's terms of that step from now. It may return others in their place."""

    def arrange(step, action):
        forward, steps = Objective.forward, itertools.count(1)

        def intercepted(*arguments):
            terms = forward(*arguments)
            return (next(steps) == step and action(terms)) or terms

        monkeypatch.setattr(Objective, "forward", intercepted)

    return arrange
