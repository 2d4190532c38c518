"""Computing one batch's gradient, for any number of processes and any size of micro-batch.

The trunk (the backbone and the pools) treats each image independently. The objective needs the
whole batch, for the neck's statistics and for the pairs of the metric losses. So a step has three
parts, as in GradCache (Gao, Zhang, Han and Callan, 2021):

1. Each process runs the trunk on its share of the batch, one micro-batch at a time.
2. The outputs of all processes are gathered, without their graphs. Every process computes the
   loss, and backpropagates it as far as those outputs.
3. Each process backpropagates its own rows' gradient through the trunk, one micro-batch at a time.
   This runs the trunk again, except for the last micro-batch, which has kept its graph.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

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
    """The encoder, up to the objective's inputs.

    It registers only the trainable weights that produce those inputs, because
    DistributedDataParallel (DDP) waits for a gradient for every registered weight.
    """

    def __init__(self, encoder: Encoder, outputs: Sequence[Name], compiled: bool) -> None:
        super().__init__()
        model = encoder.model
        modules: list[nn.Module] = [model.backbone, *model.pools]
        if model.horde and "orders" in outputs:
            modules.append(model.horde)
        self.weights = nn.ParameterList()
        for module in modules:
            self.weights.extend(weight for weight in module.parameters() if weight.requires_grad)
        self.encode: Callable[[Tensors], Tensors] = partial(encoder, outputs=outputs)
        if compiled and len(self.weights):
            # With torch's own random numbers, a micro-batch that runs again drops the same paths.
            options: dict[str, Any] = {"fallback_random": True}
            self.encode = torch.compile(self.encode, dynamic=False, options=options)

    def forward(self, inputs: Tensors) -> Tensors:
        return self.encode(inputs)


class Gradient:
    """Computes a batch's loss, and fills in `grad` for the weights that were trainable at creation.

    Args:
        micro_batch_size: The most images for which the trunk keeps a graph at once. None means
            this process's whole share of the batch.
        compiled: Whether to pass the trunk through torch.compile, if it has weights to train.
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
        self._objective = objective
        self._processes = processes
        self._scaler = scaler
        self._micro_batch_size = micro_batch_size
        self._trunk = _Trunk(encoder, objective.inputs(), compiled)
        self._trains_trunk = len(self._trunk.weights) > 0
        self._ddp = None
        if self._trains_trunk and processes.count > 1:
            self._ddp = DistributedDataParallel(self._trunk)
        trunk_weights = set(self._trunk.weights)
        trainable = [weight for weight in objective.parameters() if weight.requires_grad]
        self._head_weights = [weight for weight in trainable if weight not in trunk_weights]

    def __call__(self, share: Batch, targets: Tensor, seed: int) -> dict[str, Tensor]:
        """Backpropagate one batch, and return the terms of its loss.

        Args:
            share: This process's part of the batch.
            targets: The class numbers of the whole batch, of shape (batch,).
            seed: The seed for the step's random numbers.
        """
        rows = self._usable_rows(share, len(targets))
        size = self._micro_batch_size or len(share.problems)
        trunk = self._ddp or self._trunk
        *earlier_inputs, last_inputs = split_rows(share.tensors, size)
        encoded = []
        with torch.no_grad():
            for number, inputs in enumerate(earlier_inputs):
                encoded.append(self._encode(self._trunk, inputs, seed, number))

        # The last micro-batch keeps its graph, so it need not run again.
        with self._averaging(is_last_backward=not earlier_inputs):
            encoded.append(self._encode(trunk, last_inputs, seed, len(earlier_inputs)))
            terms, gradients = self._through_objective(join_rows(encoded), targets, rows, seed)
            if not self._trains_trunk:
                return terms
            *earlier_gradients, last_gradients = split_rows(gradients, size)
            _backward(encoded.pop(), last_gradients)

        remaining = zip(earlier_inputs, earlier_gradients, strict=True)
        for number, (inputs, gradient) in enumerate(remaining):
            with self._averaging(is_last_backward=number == len(earlier_inputs) - 1):
                _backward(self._encode(trunk, inputs, seed, number), gradient)
        return terms

    def _usable_rows(self, share: Batch, size: int) -> slice | list[int]:
        """The rows of the gathered batch that are neither padding nor unreadable images."""
        if not self._processes.any(any(share.problems)):
            return slice(size)
        problems = self._processes.gather_lists(share.problems)[:size]
        if all(problems):
            raise KSPDError(f"No image of a batch can be read. {problems[0]} Then continue with --resume.")
        for problem in filter(None, problems):
            warn_once(f"Left out an image. {problem}")
        return [row for row, problem in enumerate(problems) if problem is None]

    def _averaging(self, is_last_backward: bool) -> AbstractContextManager[object]:
        """A context that lets DDP average the gradients only in the batch's last backward pass."""
        if is_last_backward or self._ddp is None:
            return nullcontext()
        return self._ddp.no_sync()

    def _encode(self, trunk: nn.Module, inputs: Tensors, seed: int, number: int) -> Tensors:
        # Each micro-batch has its own seed, so it drops the same paths and units when run again.
        torch.manual_seed(seed + 1 + self._processes.rank + number * self._processes.count)
        return trunk(inputs)

    def _through_objective(
        self, share: Tensors, targets: Tensor, rows: slice | list[int], seed: int
    ) -> tuple[dict[str, Tensor], Tensors]:
        """Returns the loss terms, and the gradient at this process's `share` of trunk outputs."""
        processes = self._processes
        gathered = {
            name: processes.gather(output.detach()).requires_grad_(self._trains_trunk) for name, output in share.items()
        }
        torch.manual_seed(seed)  # In the objective, every process must draw the same numbers.
        terms = self._objective({name: output[rows] for name, output in gathered.items()}, targets[rows])
        loss = self._scaler.scale(terms["loss"])
        # In head training, a loss that acts only on the feature maps is a constant.
        if loss.requires_grad:
            loss.backward()
        # Every process has the same gradient for the head, up to rounding. Averaging keeps those
        # small differences from adding up over the steps.
        processes.average([_gradient_of(weight) for weight in self._head_weights])
        if not self._trains_trunk:
            return terms, {}
        own_rows = processes.share(len(targets))
        # The whole gradient is the sum over the processes, but DDP takes their mean.
        gradients = {name: _gradient_of(output)[own_rows] * processes.count for name, output in gathered.items()}
        return terms, gradients


def _gradient_of(leaf: Tensor) -> Tensor:
    """`leaf.grad`. It is set to zero if the loss did not use `leaf`, as when no pair was mined."""
    if leaf.grad is None:
        leaf.grad = torch.zeros_like(leaf)
    return leaf.grad


def _backward(outputs: Tensors, gradients: Tensors) -> None:
    names = [name for name, output in outputs.items() if output.requires_grad]
    torch.autograd.backward([outputs[name] for name in names], [gradients[name] for name in names])
