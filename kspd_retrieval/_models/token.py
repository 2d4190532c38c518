"""Finds a backbone's token, and the attention that the token pays to each position of the image.

The token is the backbone's own embedding: its class token, or the output of its attention pool.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.models import get_model_args
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def has_token(net: nn.Module) -> bool:
    """Return whether a timm model has a class token or an attention pool, and its head pools."""
    if get_model_args(net).get("global_pool") == "":
        return False
    if any(name.endswith("cls_token") for name, _ in net.named_parameters()):
        return True
    defined_in = (type(module).__module__ for module in net.modules())
    return any(name.startswith("timm.layers.attention_pool") for name in defined_in)


def token_pooling(net: nn.Module) -> str | None:
    """Return the `global_pool` under which a model with a token returns its own embedding.

    This is usually timm's setting. But timm averages the patches of some models that were trained
    through their class token, such as DINOv3. They can be recognised by their `fc_norm`: a model
    that was really trained on the average has a norm after it.
    """
    pooling = get_model_args(net).get("global_pool")
    if pooling == "avg" and isinstance(getattr(net, "fc_norm", None), nn.Identity):
        return "token"
    return pooling


def pools_by_attention(pooling: str | None) -> bool:
    """Return whether the token's last attention is meaningful under this `global_pool`.

    In a model that takes the mean or the maximum of its patches, that attention was never trained.
    """
    return pooling not in ("avg", "max", "avgmax")


def is_transformer(net: nn.Module) -> bool:
    return any(hasattr(module, "qkv") or hasattr(module, "fused_attn") for module in net.modules())


def use_fused_attention(net: nn.Module) -> None:
    """Make the model call torch's fused attention, the only kind that `KeepLastAttention` sees."""
    for module in net.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # type: ignore[assignment]


class KeepLastAttention(TorchFunctionMode):
    """A context that records, in `call`, the arguments of the last attention that runs within it.

    The first query of a backbone's last attention is the token's, both for a class token and for
    an attention pool. The arguments already include any rotary embeddings, norms and position
    biases, so this works for any architecture. Only the current thread is watched.
    """

    def __init__(self, call: dict[str, Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            self.call.update(
                queries=args[0],
                keys=args[1],
                scale=kwargs.get("scale"),
                bias=kwargs.get("attn_mask"),
            )
        return func(*args, **kwargs)


def attention_over(feature_map: Tensor, call: dict[str, Any]) -> Tensor | None:
    """Compute the token's attention to each position, averaged over the attention heads.

    Args:
        feature_map: The last feature map, (B, C, H, W).
        call: What `KeepLastAttention` recorded. Its queries and keys are (B, heads, tokens, size).

    Returns:
        (B, 1, H, W), with no gradient. The result is None if the recorded attention was not over
        the whole map, but over windows or a coarser grid.
    """
    batch, _, height, width = feature_map.shape
    keys = call.get("keys")
    if keys is None or keys.ndim != 4 or keys.shape[0] != batch or keys.shape[2] < height * width:
        return None
    dtype = torch.promote_types(feature_map.dtype, torch.float32)
    query = call["queries"][:, :, :1].detach().to(dtype)
    scale = call["scale"] or keys.shape[3] ** -0.5
    logits = (query * keys.detach().to(dtype)).sum(3) * scale
    if call["bias"] is not None and call["bias"].is_floating_point():
        logits = logits + call["bias"][..., 0, :].detach()
    attention = logits.softmax(2).mean(1)
    on_patches = attention[:, -height * width :]  # Class and register tokens come first.
    return on_patches.reshape(batch, 1, height, width)
