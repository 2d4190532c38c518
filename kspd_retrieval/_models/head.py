"""The settings of everything after the backbone, and the three sets of defaults for them."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal

from .._errors import KSPDError, require_choice, require_count
from .._pooling import BASELINES, pool_options, require_options

NORMS = ("batch", "centre", "sqrt", "none")
HORDE_OPTIONS = {"joined": False} | pool_options("horde")


@dataclass(frozen=True)
class Head:
    """Every value is spelled out, so that a saved model does not depend on a later release's defaults.

    A new field needs a default here that gives the released behaviour; see `identity`.

    Attributes:
        stages: 1 pools the last stage. 2 pools the one before it too, and joins the descriptors.
        focus: True weights the earlier stage's positions by how strongly the last one fires there. "attention"
            weights those of every stage by the token's attention.
        norm: What follows the pool; see `Neck`.
        embed_dim: The embedding's size. 0 keeps the whole descriptor.
        sketch_dim: A longer descriptor is folded to this size before the linear layer. 0 never folds.
        horde: The options of `HORDE`, or None for no regulariser.
        layers: The backbone's layers that are pooled, or None for the default ones of `stages`.
        join: Whether the backbone's own embedding, its token, is joined to the pools' descriptors.
        weighed: Whether a fit to classes chooses the share of each stage and of the token.
    """

    pool: str
    pool_options: dict[str, Any]
    stages: int
    focus: bool | Literal["attention"]
    norm: str
    embed_dim: int
    sketch_dim: int
    horde: dict[str, Any] | None
    layers: list[int] | None = None
    join: bool = False
    weighed: bool = False

    @property
    def pools_token(self) -> bool:
        """Whether the token is the descriptor, or a part of it."""
        return self.join or self.pool == "cls"


def later_settings(head: Head) -> dict[str, Any]:
    """Those that version 1 of the model lacks, which have a default here, where they differ from that default."""
    defaults = {field.name: field.default for field in fields(head) if field.default is not MISSING}
    return {name: getattr(head, name) for name, default in defaults.items() if getattr(head, name) != default}


HEAD_SETTINGS = ("head", *(field.name for field in fields(Head)))

_HEADS: dict[str, dict[str, Any]] = {
    "paper": {"stages": 1, "norm": "batch", "sketch_dim": 8192, "spd": {"reduce_to": 512}},
    "tuned": {"stages": 2, "norm": "centre", "sketch_dim": 16384, "spd": {"reduce_to": 128, "softness": 0.8}},
}
_HEADS["joined"] = _HEADS["tuned"]  # But weighed, and with the token and its attention where a backbone has them.


def _layers(layers: Any) -> list[int] | None:
    if layers is None:
        return None
    listed = list(layers) if isinstance(layers, list | tuple) else [layers]
    if len(listed) not in (1, 2) or any(type(layer) is not int for layer in listed):
        raise KSPDError(f"layers takes the numbers of one layer or two, such as [9, 11], not {layers!r}.")
    return listed


def resolve_head(settings: Mapping[str, Any]) -> Head:
    """Fill in whatever `settings` leaves out from the defaults that its `head` names."""
    given = {key: value for key, value in settings.items() if value is not None}
    require_choice("head", given["head"], _HEADS)
    defaults = _HEADS[given["head"]]
    pool = given.get("pool", "kspd")
    options = pool_options(pool) | (defaults["spd"] if pool in ("kspd", "cov") else {})
    joined, layers, focus = given["head"] == "joined", _layers(given.get("layers")), given.get("focus", True)
    if layers and given.get("stages", len(layers)) != len(layers):
        raise KSPDError(f"stages is {given['stages']!r}, but layers is {layers}. Leave out stages.")
    stages = given.get("stages", 1 if pool == "cls" else defaults["stages"])
    head = Head(
        pool=pool,
        pool_options=options | dict(given.get("pool_options", {})),
        stages=len(layers) if layers else stages,
        focus="attention" if joined and focus is True else focus,
        norm=given.get("norm", defaults["norm"]),
        embed_dim=given.get("embed_dim", 512),
        sketch_dim=given.get("sketch_dim", defaults["sketch_dim"]),
        horde=dict(given["horde"]) if "horde" in given else None,
        layers=layers,
        join=given.get("join", joined) and pool not in BASELINES,
        weighed=given.get("weighed", joined),
    )
    require_options(f"the {pool} pool", head.pool_options, options)
    require_options("HORDE", head.horde or {}, HORDE_OPTIONS)
    require_choice("norm", head.norm, NORMS)
    require_count("embed_dim", head.embed_dim, 0)
    require_count("sketch_dim", head.sketch_dim, 0)
    if head.stages not in (1, 2):
        raise KSPDError(f"stages must be 1 or 2, not {head.stages!r}.")
    if not isinstance(head.focus, bool) and head.focus != "attention":
        raise KSPDError(f"focus must be true or false, not {head.focus!r}.")
    return head
