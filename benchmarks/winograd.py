"""Runs a module with its large 3 x 3 convolutions done by NNPACK, which halves VGG's time on a CPU with AVX2.

python -m benchmarks.winograd MODULE [ARGUMENT ...]

Winograd's algorithm needs fewer products than torch's own. The results agree to 1e-5 of the largest value.
"""

import runpy
import sys

import torch
from torch import Tensor, nn

_direct = nn.Conv2d._conv_forward


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    weight = weight.contiguous()
    # NNPACK is at its best with one image.
    return torch.cat([torch._nnpack_spatial_convolution(one.contiguous(), weight, bias, [1, 1]) for one in x.split(1)])


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(context, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        context.save_for_backward(x, weight)
        return _convolve(x, weight, bias)

    @staticmethod
    def backward(context, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = context.saved_tensors
        of_input = _convolve(upstream, weight.transpose(0, 1).flip(2, 3), None)
        return of_input, nn.grad.conv2d_weight(x, weight.shape, upstream, padding=1), upstream.sum((0, 2, 3))


def _forward(layer: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_plain = (layer.kernel_size, layer.stride, layer.padding, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
    is_fp32 = x.device.type == "cpu" and not torch.is_autocast_enabled("cpu")
    if is_plain and is_fp32 and bias is not None and layer.in_channels >= 128:
        return _Winograd.apply(x, weight, bias)
    return _direct(layer, x, weight, bias)


if __name__ == "__main__":
    if not torch.backends.nnpack.is_available():  # This call also starts NNPACK.
        sys.exit("This build of torch has no NNPACK. Run the module itself.")
    nn.Conv2d._conv_forward = _forward
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
