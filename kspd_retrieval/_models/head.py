"""Defines the settings of the head, and their defaults under "paper", "tuned" and "joined"."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._errors import KSPDError, require_choice, require_count
from .._pooling import BASELINES, pool_options, require_options

DEFAULT_HEAD = "joined"
NORMS = ("batch", "centre", "sqrt", "none")
HORDE_OPTIONS = {"joined": False} | pool_options("horde")


@dataclass(frozen=True)
class Head:
    """The settings of the head, which is everything after the backbone.

    Every value is explicit, so that a saved model does not depend on a later release's defaults.
    A new field needs a default here that keeps the released behaviour; see `identity.py`.

    Attributes:
        pool, pool_options: The name of the pool, and all of its options.
        stages: 1 pools the last stage. 2 also pools an earlier one, and joins the descriptors.
        focus: How positions are weighted before pooling. True weights the earlier stage's
            positions by the strength of the last stage there. "attention" weights every stage's
            positions by the token's attention, and "learned" by a `LearnedFocus`. False weights nothing.
        norm: How the descriptor is normalised; see `Neck`.
        embed_dim: The size of the embedding. 0 keeps the whole descriptor.
        sketch_dim: A longer descriptor is folded to this size before the neck's linear layer.
            0 turns folding off.
        horde: The options of the `HORDE` regulariser, or None to leave it out.
        layers: The backbone's layers that are pooled, or None for the default ones.
        join: Whether the token, the backbone's own embedding, is appended to the descriptor.
        weighed: Whether a fit with labels chooses the share of each stage and of the token.
        guide: The map from which a learned focus is computed: 0 for the first, and -1 for the last.
        clip: Whether the backbone is CLIP's as it was published, so that the pool "cls" takes its projection too.
    """

    pool: str
    pool_options: dict[str, Any]
    stages: int
    focus: bool | Literal["attention", "learned"]
    norm: str
    embed_dim: int
    sketch_dim: int
    horde: dict[str, Any] | None
    layers: list[int] | None = None
    join: bool = False
    weighed: bool = False
    guide: int = -1
    clip: bool = False

    @property
    def pools_token(self) -> bool:
        """Whether the token is the descriptor, or a part of it."""
        return self.join or self.pool == "cls"

    @property
    def needs_token(self) -> bool:
        """Whether the backbone must compute the token, to pool it or for its attention."""
        return self.pools_token or self.focus == "attention"


HEAD_SETTINGS = ("head", *(field.name for field in fields(Head)))

# The entry "spd" contains the default options of the pools "kspd" and "cov".
_HEADS: dict[str, dict[str, Any]] = {
    "paper": {"stages": 1, "norm": "batch", "sketch_dim": 8192, "spd": {"reduce_to": 512}},
    "tuned": {
        "stages": 2,
        "norm": "centre",
        "sketch_dim": 16384,
        "spd": {"reduce_to": 128, "softness": 0.8},
    },
}
# `resolve_head` adds what is special to "joined": the token, its attention, and fitted shares.
_HEADS["joined"] = _HEADS["tuned"]


def _parse_layers(layers: Any) -> list[int] | None:
    if layers is None:
        return None
    listed = list(layers) if isinstance(layers, list | tuple) else [layers]
    if len(listed) not in (1, 2) or any(type(layer) is not int for layer in listed):
        raise KSPDError(f"layers takes the numbers of one layer or two, such as [9, 11], not {layers!r}.")
    return listed


def resolve_head(settings: Mapping[str, Any]) -> Head:
    """Complete and check the settings of a head.

    `settings["head"]` names the defaults. They fill in every setting that is missing or None.
    """
    given = {key: value for key, value in settings.items() if value is not None}
    if "auto" in (given.get("layers"), given.get("focus")):
        raise KSPDError(
            'Only `kspd train` and `kspd index build` can choose "auto" layers or focus, since that takes images. '
            "Name the layers and the focus, or leave them out."
        )
    require_choice("head", given["head"], _HEADS)
    defaults = _HEADS[given["head"]]
    is_joined = given["head"] == "joined"

    pool = given.get("pool", "kspd")
    default_options = pool_options(pool)
    if pool in ("kspd", "cov"):
        default_options = default_options | defaults["spd"]

    layers = _parse_layers(given.get("layers"))
    if layers:
        stages = len(layers)
        if given.get("stages", stages) != stages:
            raise KSPDError(f"stages is {given['stages']!r}, but layers is {layers}. Leave out stages.")
    elif pool == "cls":
        stages = given.get("stages", 1)
    else:
        stages = given.get("stages", defaults["stages"])

    focus = given.get("focus", True)
    if is_joined and focus is True:
        focus = "attention"

    head = Head(
        pool=pool,
        pool_options=default_options | dict(given.get("pool_options", {})),
        stages=stages,
        focus=focus,
        norm=given.get("norm", defaults["norm"]),
        embed_dim=given.get("embed_dim", 512),
        sketch_dim=given.get("sketch_dim", defaults["sketch_dim"]),
        horde=dict(given["horde"]) if "horde" in given else None,
        layers=layers,
        join=given.get("join", is_joined) and pool not in BASELINES,
        weighed=given.get("weighed", is_joined),
        guide=given.get("guide", -1),
        clip=given.get("clip", False),
    )
    _check_head(head, default_options)
    return head


def _check_head(head: Head, default_options: Mapping[str, Any]) -> None:
    require_options(f"the {head.pool} pool", head.pool_options, default_options)
    require_options("HORDE", head.horde or {}, HORDE_OPTIONS)
    require_choice("norm", head.norm, NORMS)
    require_count("embed_dim", head.embed_dim, 0)
    require_count("sketch_dim", head.sketch_dim, 0)
    if head.stages not in (1, 2):
        raise KSPDError(f"stages must be 1 or 2, not {head.stages!r}.")
    if not isinstance(head.focus, bool) and head.focus not in ("attention", "learned"):
        raise KSPDError(f'focus must be true, false or "learned", not {head.focus!r}.')
    if head.guide not in (0, -1):
        raise KSPDError(f"guide must be 0 or -1, not {head.guide!r}.")
