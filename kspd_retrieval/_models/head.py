"""The settings of everything after the backbone, and the two sets of defaults for them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._errors import KSPDError, require_choice, require_count
from .._pooling import pool_options, require_options

NORMS = ("batch", "centre", "sqrt", "none")
HORDE_OPTIONS = {"joined": False} | pool_options("horde")


@dataclass(frozen=True)
class Head:
    """Every value is spelled out, so that a saved model does not depend on a later release's defaults.

    A new field needs a default here that gives the released behaviour; see `identity`.

    Attributes:
        stages: 1 pools the last stage. 2 pools the one before it too, and joins the descriptors.
        focus: With two stages, weight the earlier one's positions by how strongly the last one fires there.
        norm: What follows the pool; see `Neck`.
        embed_dim: The embedding's size. 0 keeps the whole descriptor.
        sketch_dim: A longer descriptor is folded to this size before the linear layer. 0 never folds.
        horde: The options of `HORDE`, or None for no regulariser.
    """

    pool: str
    pool_options: dict[str, Any]
    stages: int
    focus: bool
    norm: str
    embed_dim: int
    sketch_dim: int
    horde: dict[str, Any] | None


HEAD_SETTINGS = ("head", *(field.name for field in fields(Head)))

_HEADS: dict[str, dict[str, Any]] = {
    "paper": {"stages": 1, "norm": "batch", "sketch_dim": 8192, "spd": {"reduce_to": 512}},
    "tuned": {"stages": 2, "norm": "centre", "sketch_dim": 16384, "spd": {"reduce_to": 128, "softness": 0.8}},
}


def resolve_head(settings: Mapping[str, Any]) -> Head:
    """Fill in whatever `settings` leaves out from the defaults that its `head` names."""
    given = {key: value for key, value in settings.items() if value is not None}
    require_choice("head", given["head"], _HEADS)
    defaults = _HEADS[given["head"]]
    pool = given.get("pool", "kspd")
    options = pool_options(pool) | (defaults["spd"] if pool in ("kspd", "cov") else {})
    head = Head(
        pool=pool,
        pool_options=options | dict(given.get("pool_options", {})),
        stages=given.get("stages", defaults["stages"]),
        focus=given.get("focus", True),
        norm=given.get("norm", defaults["norm"]),
        embed_dim=given.get("embed_dim", 512),
        sketch_dim=given.get("sketch_dim", defaults["sketch_dim"]),
        horde=dict(given["horde"]) if "horde" in given else None,
    )
    require_options(f"the {pool} pool", head.pool_options, options)
    require_options("HORDE", head.horde or {}, HORDE_OPTIONS)
    require_choice("norm", head.norm, NORMS)
    require_count("embed_dim", head.embed_dim, 0)
    require_count("sketch_dim", head.sketch_dim, 0)
    if head.stages not in (1, 2):
        raise KSPDError(f"stages must be 1 or 2, not {head.stages!r}.")
    if not isinstance(head.focus, bool):
        raise KSPDError(f"focus must be true or false, not {head.focus!r}.")
    return head
