"""Chooses a head's layers, its focus, and the share of each part of its descriptor, on held-out scenes or classes.

The backbone runs once over a sample of the images, and gives the maps of every layer in question. Each part is pooled
once. A candidate's Gram matrix is a weighted sum of those of its parts, and its scores need nothing else.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._console import say
from .._data import Sample, View, are_a_catalogue, numbered, scene_numbers
from .._models import Origin, PooledNet, shares_of
from .runner import Runner
from .scoring import Judge, Verdict, clearly_best, sample_to_score
from .survey import Part, Survey

# The first of each is kept unless another is clearly better.
_TOKEN_SHARES = (0.5, 0.25, 0.75, 1.0)  # At 1, the embedding comes from the token alone.
_EARLIER_SHARES = (0.5, 0.1, 0.25, 0.75)
_CENTRAL = (0.8, 0.5)


class Freedom(NamedTuple):
    """What may be chosen besides the shares. `stages` is the number of layers, if that is fixed."""

    layers: bool = False
    focus: bool = False
    stages: int | None = None


@dataclass(frozen=True)
class Choice:
    """The outcome, in values that JSON can hold. The default changes nothing.

    Attributes:
        settings: The settings of the head that replace the given ones.
        shares, coefficients: Those of the neck and of the learned focus, if they were fitted. Of a focus
            that goes by the centre and the strength alone, only those last two coefficients are given.
        summary, scores: What was chosen and on what, and each candidate's figure.
    """

    settings: dict[str, Any] = field(default_factory=dict)
    shares: list[float] | None = None
    coefficients: list[float] | None = None
    summary: str = ""
    scores: dict[str, float] = field(default_factory=dict)

    def announce(self) -> None:
        width = max(map(len, self.scores), default=0)
        if self.summary:
            say("\n".join([self.summary, *(f"  {name:{width}}  {score:6.1%}" for name, score in self.scores.items())]))

    def apply(self, model: PooledNet) -> PooledNet:
        """Give the fitted values to a model that was created with `settings`, and return it."""
        if self.shares and model.neck.shares is not None:
            model.neck.shares.copy_(torch.tensor(self.shares))
        if self.coefficients and model.focus is not None:
            model.focus.coefficients[-len(self.coefficients) :] = torch.tensor(self.coefficients)
        return model


class _Candidate(NamedTuple):
    layers: tuple[Origin, ...]
    focus: bool | str
    join: bool

    @property
    def parts(self) -> list[Part]:
        """The parts of its descriptor, as `PooledNet.describe` computes them."""
        if isinstance(self.focus, str):
            pooled = [Part(layer, self.focus) for layer in self.layers]
        else:
            *earlier, last = self.layers
            pooled = [*(Part(layer, last if self.focus else None) for layer in earlier), Part(last, None)]
        return [*pooled, Part("token", None)] if self.join else pooled

    @property
    def settings(self) -> dict[str, Any]:
        layers = None if "last_map" in self.layers else list(self.layers)
        return {"layers": layers, "focus": self.focus, "join": self.join}

    def __str__(self) -> str:
        layers = " and ".join(map(str, self.layers))
        layers = "the last layer" if layers == "last_map" else f"layer{'s' * (len(self.layers) > 1)} {layers}"
        focus = {"learned": "a learned focus", False: "no focus"}.get(self.focus, "the usual focus")
        return f"{layers}{' and the token' * self.join}, {focus}"


def _candidates(model: PooledNet, free: Freedom) -> tuple[list[_Candidate], Origin]:
    """Return the candidates, of which the first is the model as it is, and the layer that guides a learned focus."""
    head, backbone = model.head, model.backbone
    own = _Candidate(tuple(backbone.indices) or ("last_map",), head.focus, head.join)
    known = backbone.early_and_middle
    layer_sets, last = [own.layers], own.layers[-1]
    if free.layers and known:
        guide: Origin = known[-1]
        layer_sets += [(guide,)] if free.stages == 1 else [tuple(known), (guide, last)]
    elif free.focus:
        guide = own.layers[backbone.guide]
    else:
        guide = own.layers[head.guide]

    # A learned focus can be even or follow the strength, so the usual one need not be tried on other layers too.
    focus = "learned" if free.focus else own.focus
    candidates = [own]
    for layers in layer_sets:
        is_possible = guide in layers if focus == "learned" else focus != "attention" or last in layers
        if is_possible and free.stages in (None, len(layers)):
            candidates.append(_Candidate(layers, focus, own.join and last in layers))
    return list(dict.fromkeys(candidates)), guide


def _for_a_catalogue(model: PooledNet, free: Freedom) -> Choice:
    """Views of one picture cannot choose: they favour the earliest layers, and a focus on what pasting leaves behind.

    So take an early layer for colour and print, the last for shape, and the centre, where people put an object.
    """
    layers: tuple[Origin, ...] = tuple(model.backbone.indices) or ("last_map",)
    if free.layers and len(layers) == 2 and model.backbone.early_and_middle:
        layers = model.backbone.early_and_middle[0], layers[-1]
    chosen = _Candidate(layers, "learned", model.head.join)
    summary = f"Took {str(chosen).replace('a learned focus', 'a focus on the centre')}, as the classes have few images."
    return Choice(chosen.settings, coefficients=[*_CENTRAL], summary=summary)


def best_shares(grams: Sequence[Tensor], stages: int, judge: Callable[[Tensor], Verdict]) -> list[float]:
    """Return a share for each part: for each of the stages, and then for any token. The stages are balanced first."""

    def verdict(earlier: float, token: float | None) -> Verdict:
        return judge(_mixed(grams, shares_of(stages, earlier, token)))

    earlier = _EARLIER_SHARES[0]
    token = _TOKEN_SHARES[0] if len(grams) > stages else None
    if stages == 2:
        earlier = clearly_best({share: verdict(share, token) for share in _EARLIER_SHARES})
    if token is not None:
        token = clearly_best({share: verdict(earlier, share) for share in _TOKEN_SHARES})
    return shares_of(stages, earlier, token)


def _mixed(grams: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    return torch.stack([share * gram for share, gram in zip(shares, grams, strict=True)]).sum(0)


@torch.no_grad()
def choose(
    runner: Runner,
    samples: Sequence[Sample],
    free: Freedom,
    caching: Callable[[Runner, int], Runner],
    unseen: bool = False,
) -> Choice:
    """Choose for the model of `runner`, which reads images. The model is not changed.

    Args:
        samples: Labelled images, with their scenes.
        caching: Given a runner and a number of views, it returns a runner that computes their maps only once.
        unseen: Whether the embeddings will be used to search among other classes than these.
    """
    model = runner.model
    if model.head.pool == "cls":
        return Choice()
    if free.focus and are_a_catalogue(samples):
        return _for_a_catalogue(model, free)
    candidates, guide = _candidates(model, free)
    learns = any(candidate.focus == "learned" for candidate in candidates)
    if len(candidates) == 1 and not learns and model.neck.shares is None:
        return Choice()
    targets, scenes = numbered(sample.label for sample in samples), scene_numbers(samples)
    sampled = sample_to_score(targets)
    if not Judge(targets[sampled], scenes[sampled], unseen).has_enough:
        too_few = f"Kept {candidates[0]}: too few scenes can be held out to choose others."
        return Choice(summary=too_few if len(candidates) > 1 else "")

    parts = list(dict.fromkeys(part for candidate in candidates for part in candidate.parts))
    survey = Survey(runner, parts, [View(samples[i].path) for i in sampled], caching)
    coefficients = survey.learn_focus(guide, targets[sampled], scenes[sampled]) if learns else None
    grams, read = survey.grams(guide, coefficients)
    judge = Judge(targets[sampled[read]], scenes[sampled[read]], unseen)

    def decide() -> Choice:
        verdicts = {}
        for each in candidates:
            even = shares_of(len(each.layers), token=_TOKEN_SHARES[0] if each.join else None)
            verdicts[each] = judge(_mixed([grams[part] for part in each.parts], even))
        chosen = clearly_best(verdicts)
        is_own, has_rivals = chosen == candidates[0], len(candidates) > 1
        shares = None
        if model.head.weighed or not is_own:
            shares = best_shares([grams[part] for part in chosen.parts], len(chosen.layers), judge)
        reason = ", since no other is clearly better" if is_own else ""
        return Choice(
            settings={} if is_own else chosen.settings,
            shares=shares,
            coefficients=coefficients.tolist() if coefficients is not None and chosen.focus == "learned" else None,
            summary=f"Chose {chosen}{reason}. {judge.basis}:" if has_rivals else "",
            scores={str(each): verdict.figure for each, verdict in verdicts.items()} if has_rivals else {},
        )

    return runner.processes.from_main(decide)
