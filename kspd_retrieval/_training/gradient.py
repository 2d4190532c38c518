"""The gradient of one batch: the same on any number of processes, and with micro-batches of any size.

The trunk (the backbone and the pools) treats each image alone. The objective needs the whole batch, for the neck's
statistics and the losses' pairs. So the trunk's outputs are gathered without their graphs, and every process takes
the loss back to them. Each then takes its own rows' gradient back through the trunk, one micro-batch at a time,
running the trunk again for that. This is GradCache (Gao, Zhang, Han and Callan, 2021).
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from .._console import warn_once
from .._data import Batch
from .._distributed import Processes
from .._embedding import join_rows, split_rows
from .._errors import KSPDError
from .._models import Encoder, Name, Tensors
from .objective import Objective


class _Trunk(nn.Module):
    """The encoder up to the objective's inputs. It owns only the weights on that way, since DDP waits for all."""

    def __init__(self, encoder: Encoder, outputs: Sequence[Name], compiled: bool) -> None:
        super().__init__()
        model = encoder.model
        modules = [model.backbone, *model.pools, *([model.horde] if model.horde and "orders" in outputs else [])]
        self.weights = nn.ParameterList(p for module in modules for p in module.parameters() if p.requires_grad)
        self.encode: Callable[[Tensors], Tensors] = partial(encoder, outputs=outputs)
        if compiled and len(self.weights):
            # With torch's own random numbers, a micro-batch that is run again drops the same paths.
            self.encode = torch.compile(self.encode, dynamic=False, options={"fallback_random": True})

    def forward(self, inputs: Tensors) -> Tensors:
        return self.encode(inputs)


class Gradient:
    """Fills in the `grad` of the weights that were trainable when it was made.

    Args:
        micro_batch_size: The most images that the trunk holds a graph for. None is this process's whole share.
        compiled: Whether a trunk that has weights to train goes through torch.compile.
    """

    def __init__(
        self,
        encoder: Encoder,
        objective: Objective,
        processes: Processes,
        scaler: GradScaler,
        micro_batch_size: int | None,
        compiled: bool = False,
    ) -> None:
        self._objective, self._processes, self._scaler = objective, processes, scaler
        self._micro_batch_size = micro_batch_size
        self._trunk = _Trunk(encoder, objective.inputs(), compiled)
        self._trains_trunk = len(self._trunk.weights) > 0
        self._ddp = DistributedDataParallel(self._trunk) if self._trains_trunk and processes.count > 1 else None
        of_trunk = set(self._trunk.weights)
        self._of_head = [p for p in objective.parameters() if p.requires_grad and p not in of_trunk]

    def __call__(self, share: Batch, targets: Tensor, seed: int) -> dict[str, Tensor]:
        """Returns the terms of the loss. `share` is this process's part of the batch whose classes are `targets`."""
        rows = self._usable_rows(share, len(targets))
        *earlier, last = split_rows(share.tensors, self._micro_batch_size or len(share.problems))
        with torch.no_grad():
            encoded = [self._encode(self._trunk, part, seed, number) for number, part in enumerate(earlier)]
        with self._averaging(not earlier):  # The last micro-batch keeps its graph, and need not run again.
            encoded.append(self._encode(self._ddp or self._trunk, last, seed, len(earlier)))
            terms, gradients = self._through_objective(join_rows(encoded), targets, rows, seed)
            if not self._trains_trunk:
                return terms
            *of_earlier, of_last = split_rows(gradients, self._micro_batch_size or len(share.problems))
            _backward(encoded.pop(), of_last)
        for number, (part, gradient) in enumerate(zip(earlier, of_earlier, strict=True)):
            with self._averaging(number == len(earlier) - 1):
                _backward(self._encode(self._ddp or self._trunk, part, seed, number), gradient)
        return terms

    def _usable_rows(self, share: Batch, size: int) -> slice | list[int]:
        """The rows of the gathered batch that are neither padding nor images that could not be read."""
        if not self._processes.any(any(share.problems)):
            return slice(size)
        problems = self._processes.gather_lists(share.problems)[:size]
        if all(problems):
            raise KSPDError(f"No image of a batch can be read. {problems[0]} Then go on with --resume.")
        for problem in filter(None, problems):
            warn_once(f"Left out an image. {problem}")
        return [row for row, problem in enumerate(problems) if problem is None]

    def _averaging(self, now: bool) -> AbstractContextManager[object]:
        """DDP averages the trunk's gradients during a batch's last backward pass."""
        return nullcontext() if now or self._ddp is None else self._ddp.no_sync()

    def _encode(self, trunk: nn.Module, inputs: Tensors, seed: int, number: int) -> Tensors:
        # Run again, a micro-batch must drop the same paths and units.
        torch.manual_seed(seed + 1 + self._processes.rank + number * self._processes.count)
        return trunk(inputs)

    def _through_objective(
        self, share: Tensors, targets: Tensor, rows: slice | list[int], seed: int
    ) -> tuple[dict[str, Tensor], Tensors]:
        """The terms of the loss, and its gradient at this process's share of the trunk's outputs."""
        processes = self._processes
        whole = {name: processes.gather(x.detach()).requires_grad_(self._trains_trunk) for name, x in share.items()}
        torch.manual_seed(seed)  # From here on every process must draw alike.
        terms = self._objective({name: x[rows] for name, x in whole.items()}, targets[rows])
        loss = self._scaler.scale(terms["loss"])
        if loss.requires_grad:  # In stage one, a loss on the maps alone is a constant.
            loss.backward()
        # All have the same gradient here. Averaging keeps the rounding of different devices from adding up.
        processes.average([_gradient_of(parameter) for parameter in self._of_head])
        if not self._trains_trunk:
            return terms, {}
        mine = processes.share(len(targets))
        # The processes' parts add up to the whole gradient, and DDP takes their mean.
        return terms, {name: _gradient_of(x)[mine] * processes.count for name, x in whole.items()}


def _gradient_of(leaf: Tensor) -> Tensor:
    """Zero for what this batch's loss did not use, as when a miner found no pair."""
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    return leaf.grad


def _backward(outputs: Tensors, gradients: Tensors) -> None:
    names = [name for name, output in outputs.items() if output.requires_grad]
    torch.autograd.backward([outputs[name] for name in names], [gradients[name] for name in names])
