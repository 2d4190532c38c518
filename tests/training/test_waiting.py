"""What keeps a GPU busy, as far as a CPU can show it. tests/gpu has the same checks on a real one."""

import pytest
import torch
from torch.amp import GradScaler
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import kspd_retrieval as kr
from kspd_retrieval._distributed import Processes
from kspd_retrieval._training import Job, load_recipe, read_splits
from kspd_retrieval._training.losses import Metric
from kspd_retrieval._training.optimizer import create_optimizer
from kspd_retrieval._training.recipe import MetricLoss
from tests.models.backbones import write_backbone


class PythonReads(TorchFunctionMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("tolist", "numpy", "cpu", "__array__", "tensor", "as_tensor"):
            self.found.append(function.__name__)
        return function(*args, **kwargs or {})


class OperatorReads(TorchDispatchMode):
    """Those whose result, or its shape, depends on values. The backward pass comes through here too."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        if tags or "eigh" in str(operator):
            self.found.append(str(operator))
        return operator(*args, **kwargs or {})


@pytest.fixture(scope="module")
def last_phase(photos, tmp_path_factory):
    """Makes the fine-tuning phase of the default recipe, on small images and with a GPU's solver."""
    backbone = tmp_path_factory.mktemp("backbones") / "default"
    write_backbone(backbone, load_recipe("default").model.backbone)
    small = {"data.root": photos, "data.image_size": 32, "train.batch_size": 4, "model.embed_dim": 16}
    small |= {"model.backbone": f"local-dir:{backbone}", "model.pool_options.reduce_to": 16}
    small |= {"model.pool_options.solver": "matmul", "train.refit": False, "train.precision": "bf16"}

    def make(settings):
        recipe = load_recipe("default", small | settings)
        phase = Job(recipe, read_splits(recipe), Processes.single("cpu")).phases()[-1]
        phase.begin(None)
        return phase

    return make


@pytest.mark.parametrize(
    ("settings", "reads"),
    [
        ({"train.micro_batch_size": 2, "loss.metric.MultiSimilarityLoss.weight": 0}, False),
        ({"train.precision": "fp32"}, True),
    ],
    ids=["softmax alone", "with a pair loss"],
)
def test_only_a_pair_loss_makes_a_step_read_a_value_on_the_host(last_phase, settings, reads):
    phase, found = last_phase(settings), []
    steps = phase.take_steps(0, 0)
    next(steps)
    with PythonReads(found), OperatorReads(found):
        next(steps)
    assert bool(found) == reads, found
    assert len(phase.read_steps(0)) == 2


@pytest.mark.slow
def test_the_default_encoder_is_one_graph(last_phase):
    # A large eps leaves the solver fewer steps to trace.
    phase = last_phase({"model.pool_options.solver": "auto", "model.pool_options.eps": 0.5})
    encoder = phase.reads.encoder.train()
    compiled = torch.compile(encoder, fullgraph=True, backend="aot_eager")
    compiled(phase.reads.blank(2), phase.objective.inputs())["descriptor"].sum().backward()
    assert all(parameter.grad is not None for parameter in encoder.model.backbone.parameters())


@pytest.mark.slow
def test_a_compiled_run_learns_as_a_plain_one(trained):
    settings = {"train.head_epochs": 0, "train.trained_stages": "all", "model.stages": 1, "train.micro_batch_size": 4}
    plain, compiled = ([row["loss"] for row in trained(settings | {"train.compile": c})[1]] for c in (False, True))
    assert compiled == pytest.approx(plain, rel=1e-2)
    assert compiled != plain


def test_a_compiler_that_fails_is_explained(trained, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no C++ compiler")

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", broken)
    with pytest.raises(kr.KSPDError, match=r"train\.compile=false"):
        trained({"train.compile": True, "train.head_epochs": 0, "model.pool": "avg"})


def test_a_batch_that_overflowed_stays_out_of_the_memory():
    metric, targets = Metric("MultiSimilarityLoss", MetricLoss(memory=16), 2, 4, 4), torch.tensor([0, 0, 1, 1])
    assert not metric(torch.full((4, 4), torch.nan), targets).isfinite()
    x = torch.randn(4, 4, requires_grad=True)
    assert torch.autograd.grad(metric(x, targets), x)[0].isfinite().all()


def test_sgd_has_no_stray_momentum_after_a_first_step_that_is_skipped(job_of):
    phase, scaler = job_of({"train.optimizer": "sgd", "train.weight_decay": 0}).phases()[-1], GradScaler("cpu")
    optimizer, _ = create_optimizer(phase.objective, phase.recipe.train, 1, scaler)
    weight = phase.objective.model.classifier.weight
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert torch.equal(optimizer.state[weight]["momentum_buffer"], torch.ones_like(weight))
