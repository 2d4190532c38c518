import pytest
import torch
from torch.amp import GradScaler

from kspd_retrieval._distributed import Processes
from kspd_retrieval._training.gradient import Gradient
from tests.training.gradients import CASES, SETTINGS, gradient_of, step_of

CPU = Processes.single("cpu")


@pytest.mark.parametrize(("pool", "size"), CASES)
def test_micro_batches_give_the_whole_batchs_gradient(pool, size, lookalikes):
    whole = gradient_of(lookalikes, CPU, pool, None)
    assert (gradient_of(lookalikes, CPU, pool, size) - whole).norm() < 1e-5 * whole.norm()


def test_a_micro_batch_is_run_again_with_the_same_random_numbers_and_none_is_larger(lookalikes):
    phase, batch, share = step_of(lookalikes, CPU, SETTINGS)
    passes = []

    def record(module, inputs):
        passes.append((len(inputs[0]), torch.is_grad_enabled(), torch.rand(()).item()))

    phase.objective.model.backbone.register_forward_pre_hook(record)
    Gradient(phase.reads.encoder, phase.objective, CPU, GradScaler("cpu", enabled=False), 4)(share, batch.targets, 0)
    sizes, with_graph, draws = zip(*passes, strict=True)
    assert (sizes, with_graph) == ((4, 4, 3, 4, 4), (False, False, True, True, True))
    assert draws[:2] == draws[3:] and len(set(draws)) == 3


def test_the_recipe_key_bounds_the_backbones_batch_and_changes_no_loss(job_of):
    losses, largest = [], []
    for size in (None, 3):
        job, sizes = job_of({"train.micro_batch_size": size, "train.cache": False, "train.optimizer": "sgd"}), []
        job.model.backbone.register_forward_hook(
            lambda _, x, out, to=sizes: to.append(len(*x) * out["last_map"].requires_grad)
        )
        losses.append([row["loss"] for row in job.run()])
        largest.append(max(sizes))
    assert largest == [8, 3]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
