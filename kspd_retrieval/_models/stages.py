"""Cutting a backbone in two, so that its frozen front runs once for each image."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from .backbone import Backbone


class _Reached(Exception):
    """Stops a forward pass at the cut, and carries the activation there."""


class Cut:
    """The backbone as a frozen front, and a rest that holds its last `trained_stages` stages.

    `rest(front(x))` is `backbone(x)`. With None for `trained_stages`, the front is empty.
    """

    def __init__(self, backbone: Backbone, trained_stages: int | None) -> None:
        self.backbone, self.trained_stages = backbone, trained_stages
        self.frozen: list[nn.Module] = []
        if trained_stages == 0:
            self.frozen = [backbone]
        elif trained_stages is not None and backbone.indices and backbone.indices[-1] >= trained_stages:
            net: Any = backbone.net
            parent = net
            # Every module on the way down to the front's last stage has its elder siblings before it.
            for name in list(net.feature_info)[backbone.indices[-1] - trained_stages]["module"].split("."):
                children = dict(parent.named_children())
                self.frozen += list(children.values())[: list(children).index(name)]
                parent = children[name]
            self.frozen.append(parent)

    def freeze(self) -> None:
        self.backbone.requires_grad_()
        for module in self.frozen:
            module.requires_grad_(False)
        if self.frozen:  # A transformer's class token and position embedding belong to no child.
            for parameter in self.backbone.net.parameters(recurse=False):
                parameter.requires_grad_(False)

    def front(self, x: Tensor) -> list[Tensor]:
        if self.trained_stages == 0:
            return self.backbone(x)

        def stop(module: nn.Module, inputs: object, output: Tensor) -> None:
            raise _Reached(output)

        with self.frozen[-1].register_forward_hook(stop):
            try:
                return self.backbone(x)
            except _Reached as reached:
                return list(reached.args)

    @contextmanager
    def skipping_front(self) -> Iterator[None]:
        """Within this block `rest` works. It must span the backward pass, which may run the rest again."""
        skipped = self.frozen if self.trained_stages else []
        for module in skipped:
            module.forward = lambda x, *args, **kwargs: x
        try:
            yield
        finally:
            for module in skipped:
                del module.forward

    def rest(self, activations: list[Tensor]) -> list[Tensor]:
        return activations if self.trained_stages == 0 else self.backbone(activations[0])

    @torch.no_grad()
    def is_clean(self, x: Tensor) -> bool:
        """Whether the two halves give the whole. They do not where work happens between modules, as in ViT."""
        if not self.frozen:
            return False
        whole, activations = self.backbone(x), self.front(x)
        with self.skipping_front(), suppress(RuntimeError, ValueError, AssertionError, IndexError):
            halves = self.rest(activations)
            return all(a.shape == b.shape and torch.allclose(a, b) for a, b in zip(whole, halves, strict=True))
        return False
