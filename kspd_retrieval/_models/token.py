"""A backbone's own embedding, the token, and the attention by which it was gathered from the image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from timm.models import get_model_args
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def has_token(net: nn.Module) -> bool:
    """Whether this timm model has a class token or an attention pool, and still a head that pools."""
    class_token = any(name.endswith("cls_token") for name, _ in net.named_parameters())
    attention_pool = any(type(module).__module__.startswith("timm.layers.attention_pool") for module in net.modules())
    return (class_token or attention_pool) and get_model_args(net).get("global_pool") != ""


def token_pooling(net: nn.Module) -> str | None:
    """The `global_pool` under which a model that `has_token` gives its own embedding.

    That is timm's, but where timm averages the patches of a model that was trained through its class token, such as
    DINOv3. A model that was trained on the average has a norm after it.
    """
    pooling = get_model_args(net).get("global_pool")
    return "token" if pooling == "avg" and isinstance(getattr(net, "fc_norm", None), nn.Identity) else pooling


def pools_by_attention(pooling: str | None) -> bool:
    """Under any other pooling, the class token's last attention was never trained."""
    return pooling not in ("avg", "max", "avgmax")


def is_transformer(net: nn.Module) -> bool:
    return any(hasattr(module, "qkv") or hasattr(module, "fused_attn") for module in net.modules())


def use_fused_attention(net: nn.Module) -> None:
    """`KeepLastAttention` sees only torch's fused function, which timm's settings may have turned off."""
    for module in net.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True  # type: ignore[assignment]


class KeepLastAttention(TorchFunctionMode):
    """Within this context, `call` gets the arguments of each attention that the thread computes, and keeps the last.

    The first query of a backbone's last attention is the token's, whether that is a class token or an attention pool.
    Rotary embeddings, norms and position biases are all among the arguments, so this needs to know no architecture.
    """

    def __init__(self, call: dict[str, Any]) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            self.call.update(queries=args[0], keys=args[1], scale=kwargs.get("scale"), bias=kwargs.get("attn_mask"))
        return func(*args, **kwargs)


def attention_over(feature_map: Tensor, call: dict[str, Any]) -> Tensor | None:
    """(B, 1, H, W): the token's attention to each position, as a mean over the heads. It has no gradient.

    None if the attention in `call` was not over the whole map, but over windows or a coarser grid.
    """
    count, _, height, width = feature_map.shape
    keys = call.get("keys")
    if keys is None or keys.ndim != 4 or keys.shape[0] != count or keys.shape[2] < height * width:
        return None
    dtype = torch.promote_types(feature_map.dtype, torch.float32)
    query = call["queries"][:, :, :1].detach().to(dtype)
    logits = (query * keys.detach().to(dtype)).sum(3) * (call["scale"] or keys.shape[3] ** -0.5)
    if call["bias"] is not None and call["bias"].is_floating_point():
        logits = logits + call["bias"][..., 0, :].detach()
    patches = logits.softmax(2).mean(1)[:, -height * width :]  # Class and register tokens come first.
    return patches.reshape(count, 1, height, width)
