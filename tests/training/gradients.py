"""One batch's gradient. Under the launcher: python -m tests.training.gradients DATA FILE"""

import sys

import torch
from safetensors.torch import save_file
from torch.amp import GradScaler

from kspd_retrieval._distributed import Processes, leave_group
from kspd_retrieval._training import Job, load_recipe, read_splits
from kspd_retrieval._training.gradient import Gradient
from tests.photographs import TINY

# Eleven images, which two processes cannot share evenly. Pair losses act on embeddings, maps and HORDE's orders.
SETTINGS = TINY | {
    "train.batch_size": 11,
    "train.trained_stages": "all",
    "model.horde": {"dim": 16, "order": 3},
    "loss.metric.ContrastiveLoss.distance": "mmd",
    "loss.metric.ProxyAnchorLoss.weight": 0.1,
}
# A convolution rounds differently in a smaller batch. In fp32, KSPD's matrix power magnifies that to 1e-3.
DTYPES = {"kspd": torch.float64, "gem": torch.float32}
CASES = [(pool, size) for pool in DTYPES for size in (1, 4, 100)]


def step_of(data, processes, settings):
    """The last phase of a job, with its first batch and this process's share of that."""
    recipe = load_recipe("cpu", settings | {"data.root": data, "train.refit": False})
    phase = Job(recipe, read_splits(recipe), processes).phases()[-1]
    batch = phase.examples.epoch(2, 0, crops=False)[0]
    phase.objective.model.neck.train()
    return phase, batch, next(phase.reads.source.load([batch.views]))


def gradient_of(data, processes, pool, micro_batch_size):
    """With no size, it is plain autograd over the whole batch."""
    phase, batch, share = step_of(data, processes, SETTINGS | {"model.pool": pool})
    encoder, objective = phase.reads.encoder.to(DTYPES[pool]), phase.objective.to(DTYPES[pool])
    if micro_batch_size is None:
        objective(encoder(share.tensors, objective.inputs()), batch.targets)["loss"].backward()
    else:
        gradient = Gradient(encoder, objective, processes, GradScaler("cpu", enabled=False), micro_batch_size)
        gradient(share, batch.targets, batch.seed)
    return torch.cat([parameter.grad.flatten() for parameter in objective.parameters()])


if __name__ == "__main__":
    launched = Processes.launched("cpu")
    assert launched.count == 2
    found = {f"{pool} {size}": gradient_of(sys.argv[1], launched, pool, size) for pool, size in CASES}
    if not launched.is_main:  # The one whose share is padded.
        save_file(found, sys.argv[2])
    leave_group()
