"""Fits a `Rule` and the threshold for "unknown" to held-out queries, and measures what they then deliver."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from .._search import Estimate, effective_count, estimate
from .evidence import Evidence
from .rules import Rule, class_terms, probabilities_of
from .scores import SHORTLIST

PRECISION = 0.9  # The default share of the answers that should be right.
FEWEST_IMAGES = 30
UNKNOWN_SHARE = 0.05  # If no query is of an unknown class, this share of future ones is assumed to be.
ONLY_COPIES = 0.99999  # The threshold when the precision cannot be reached.
_FEWEST_ANSWERS = 20  # Fewer can all be right by luck.

# The normal prior of the sharpness, the four biases and the trust. A few hundred queries outweigh it.
_PRIOR_MEANS = np.array([16.0, 0.0, 0.0, 0.0, 0.0, 16.0])
# Those of added classes are held tighter, since a handful of such classes says little of the next one.
_PRIOR_DEVIATIONS = np.array([16.0, 3.0, 0.5, 3.0, 0.5, 6.0])
# What a class that was added from one image gains in cosine: at most a constant, and at most a quantile of the
# held-out queries' leads. Each gave the best top-1 by itself: the first on birds50, the second on that and nyala.
_MOST_GAIN, _LEAD_QUANTILE = 0.12, 0.2
_LEAST = np.array([4.0, *[-np.inf] * 4, 1.0])
_USUAL_UNKNOWN_COSINE = 0.3
# A rule stays until a new fit gains this much log-likelihood: half the 95% point of χ² with five degrees of freedom.
_CLEAR_GAIN = 5.5
# Keypoints make a query several times as slow. They must add this much to the probability of the right answer.
_WORTHWHILE = 0.03
# What views cannot tell of photographs. These come from the training splits of cartons, grocery and birds50.
_SHARPNESS_BY_VIEWS, _TRUST_BY_VIEWS = 8.0, 16.0
_SUPPORT_OF_A_PHOTOGRAPH = 0.6  # Relative to a view's.
_ODDS_AT_THE_LEVEL = 4.0  # They make the threshold of the default precision.

Source = Literal["held-out images", "own images", "synthetic views", "too few images"]


class _Answers(NamedTuple):
    """The measured queries, the surest first. Each array is (queries,)."""

    probabilities: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    scenes: np.ndarray
    is_known: np.ndarray
    is_real: np.ndarray

    @classmethod
    def of(cls, evidence: Evidence, rule: Rule) -> Self:
        evidence = evidence.at(evidence.weights > 0)
        scores, columns = _shortlisted(evidence, rule)
        best = probabilities_of(scores, np.zeros(len(scores)))[:, 0]
        right = (evidence.labels[np.arange(len(best)), columns[:, 0]] == evidence.truths) & (best > 0)
        weights = _with_unknown_share(evidence.weights, evidence.stands_in)
        arrays = best, right & evidence.is_known, weights, evidence.scenes, evidence.is_known, ~evidence.stands_in
        return cls(*(array[np.argsort(-best, kind="stable")] for array in arrays))

    def precisions(self) -> np.ndarray:
        """Return the precision that can be promised if the first i + 1 queries are answered, or 0 if they are too few.

        It is the share that was right or their mean probability, whichever is lower.
        """
        observed, expected = (np.cumsum(self.weights * values) for values in (self.right, self.probabilities))
        is_enough = np.cumsum(self.is_real) >= _FEWEST_ANSWERS
        return np.where(is_enough, np.minimum(observed, expected) / np.cumsum(self.weights), 0)

    def estimate(self, outcomes: np.ndarray, is_counted: np.ndarray) -> Estimate | None:
        if not is_counted.any():
            return None
        return estimate(np.where(is_counted, outcomes, np.nan), self.scenes, self.weights)


def _with_unknown_share(weights: np.ndarray, stands_in: np.ndarray) -> np.ndarray:
    """Scale the weights of the queries that stand in for unknown ones, so that they make `UNKNOWN_SHARE` of all."""
    wanted = weights[~stands_in].sum() * UNKNOWN_SHARE / (1 - UNKNOWN_SHARE)
    return np.where(stands_in, weights * wanted / max(weights[stands_in].sum(), 1e-12), weights)


def _shortlisted(evidence: Evidence, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of each query's best classes, best first, and their columns in the evidence."""
    scores = rule.sharpness * evidence.cosines + class_terms(evidence.sizes, evidence.is_learned) @ rule.biases
    scores += rule.trust * evidence.support
    columns = np.argsort(-scores, axis=1, kind="stable")[:, :SHORTLIST]
    return np.take_along_axis(scores, columns, 1), columns


class _Likelihood:
    """The log-likelihood of the queries' true classes, among those that `rule` shortlists for them and "none"."""

    def __init__(self, evidence: Evidence, rule: Rule) -> None:
        scores, columns = _shortlisted(evidence, rule)
        cells = np.arange(len(evidence))[:, None], columns
        self._exists = np.isfinite(scores)
        cosines = np.where(self._exists, evidence.cosines[cells], 0)
        of_classes = class_terms(evidence.sizes[cells], evidence.is_learned[cells])
        self._terms = np.dstack([cosines, of_classes, evidence.support[cells]])
        self._is_true = (evidence.labels[cells] == evidence.truths[:, None]) & self._exists
        weights = _with_unknown_share(np.ones(len(evidence)), evidence.stands_in)
        self._weights = weights * effective_count(evidence.scenes, weights) / weights.sum()

    def __call__(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """Return it and its gradient, for the sharpness, the biases and the trust."""
        scores = np.where(self._exists, self._terms @ parameters, -np.inf)
        normalisers = np.logaddexp.reduce(scores, axis=1, initial=0)
        errors = self._weights[:, None] * (self._is_true - np.exp(scores - normalisers[:, None]))
        value = self._weights @ (scores.sum(1, where=self._is_true) - normalisers)
        return float(value), np.tensordot(errors, self._terms, 2)


def _parameters(rule: Rule) -> np.ndarray:
    return np.array([rule.sharpness, *rule.biases, rule.trust])


def _small_lead(evidence: Evidence) -> float:
    """Return a lead of the nearest class over the next, in cosine, that most real queries exceed."""
    second, first = np.sort(evidence.cosines[~evidence.stands_in], axis=1)[:, -2:].T
    has_two = np.isfinite(second)
    return float(np.quantile(first[has_two] - second[has_two], _LEAD_QUANTILE)) if has_two.any() else 0.0


def _fit_rule(evidence: Evidence, centre: np.ndarray | None) -> Rule:
    """Return the most probable rule. Without queries of known classes, that is the prior."""
    from scipy.optimize import minimize

    # Under the prior, a class is as likely as "none" at the cosine that a typical unknown query reaches.
    reached = evidence.cosines[evidence.stands_in].max(1)
    reached = reached[np.isfinite(reached)]
    to_parameters = np.eye(len(_PRIOR_MEANS))
    to_parameters[1, 0] = -np.median(reached) if len(reached) else -_USUAL_UNKNOWN_COSINE
    # An added class starts level with a typical learned one, and then makes up for its few images.
    learned_sizes = evidence.sizes[evidence.is_learned]
    to_parameters[2, 3] = np.mean(learned_sizes**-0.5) if len(learned_sizes) else 0
    to_parameters[4, 0] = min(_MOST_GAIN, _small_lead(evidence))
    to_parameters[5, 5] = evidence.support.any()

    def rule_at(steps: np.ndarray) -> Rule:
        """`steps` is the distance from the prior's mean, in standard deviations."""
        sharpness, *biases, trust = (to_parameters @ (_PRIOR_MEANS + steps * _PRIOR_DEVIATIONS)).tolist()
        return Rule(sharpness, tuple(biases), centre, trust)

    def loss(steps: np.ndarray, likelihood: _Likelihood) -> tuple[float, np.ndarray]:
        value, gradient = likelihood(_parameters(rule_at(steps)))
        return steps @ steps / 2 - value, steps - gradient @ to_parameters * _PRIOR_DEVIATIONS

    steps = np.zeros(len(_PRIOR_MEANS))
    bounds: list[Any] = [(least, None) for least in (_LEAST - _PRIOR_MEANS) / _PRIOR_DEVIATIONS]
    if evidence.is_known.any():
        contested = evidence.only(evidence.is_asked_for)
        for _ in range(2):  # The first fit's biases change the shortlists.
            steps = minimize(loss, steps, (_Likelihood(contested, rule_at(steps)),), jac=True, bounds=bounds).x
    if evidence.is_asked.any():  # How sure to be is decided by the real queries alone, among all their rivals.
        bounds[2:5] = [(step, step) for step in steps[2:5]]
        real = _Likelihood(evidence.at(evidence.weights > 0), rule_at(steps))
        steps = minimize(loss, steps, (real,), jac=True, bounds=bounds).x
    return rule_at(steps)


def _rule_from_views(evidence: Evidence, centre: np.ndarray | None) -> Rule:
    """Return a rule for photographs, from evidence on synthetic views. Only the classes' relative biases are fitted.

    A view has its picture's own pixels, so a rule that fitted the views would name any bird by the nearest one. This
    one wants a photograph to be as near to its class as the median view, with more support than the median stranger's.
    """
    fitted = _fit_rule(replace(evidence, support=np.zeros_like(evidence.support)), centre)
    biases = np.array([0, *fitted.biases[1:]]) / fitted.sharpness
    nearness = evidence.cosines + class_terms(evidence.sizes, evidence.is_learned) @ biases
    level = np.median(nearness[evidence.is_known].max(1))
    trust = _TRUST_BY_VIEWS * float(evidence.support.any())
    strangers = np.where(np.isfinite(nearness), evidence.support, 0)[~evidence.is_known].max(1)
    of_a_stranger = _SUPPORT_OF_A_PHOTOGRAPH * np.median(strangers) if len(strangers) else 0
    biases *= _SHARPNESS_BY_VIEWS
    biases[0] = np.log(_ODDS_AT_THE_LEVEL) - _SHARPNESS_BY_VIEWS * level - trust * of_a_stranger
    return Rule(_SHARPNESS_BY_VIEWS, tuple(biases.tolist()), centre, trust)


def _chance_of_truth(evidence: Evidence, rule: Rule) -> np.ndarray:
    """Return the probability that each query's right answer gets, which may be "none"."""
    scores, columns = _shortlisted(evidence, rule)
    chances = probabilities_of(scores, np.zeros(len(scores)))
    is_true = np.take_along_axis(evidence.labels, columns, 1) == evidence.truths[:, None]
    return np.where(evidence.is_known, chances.sum(1, where=is_true), 1 - chances.sum(1))


def _still_fits(earlier: Rule, rule: Rule, evidence: Evidence) -> bool:
    if type(earlier) is not Rule or earlier.centre is not rule.centre:
        return False
    if not evidence.is_known.any():
        return True
    likelihood = _Likelihood(evidence.at(evidence.weights > 0) if evidence.is_asked.any() else evidence, rule)
    return likelihood(_parameters(rule))[0] - likelihood(_parameters(earlier))[0] < _CLEAR_GAIN


@dataclass(frozen=True)
class Expected:
    """What a calibration delivered on held-out queries. A figure is None if nothing could be measured.

    Attributes:
        images, scenes: How many queries those were, and from how many scenes.
        reachable: If the precision could not be reached, the highest that could, and the share that it answers.
    """

    top1: Estimate | None = None
    precision: Estimate | None = None
    answered: Estimate | None = None
    images: int = 0
    scenes: int = 0
    reachable: tuple[float, float] | None = None

    @classmethod
    def of(cls, answers: _Answers, threshold: float) -> Self:
        is_answered, reachable = answers.probabilities >= threshold, None
        if threshold == ONLY_COPIES:
            best = answers.precisions().argmax()
            share = answers.weights[: best + 1].sum() / answers.weights.sum()
            reachable = float(answers.precisions()[best]), float(share)
        return cls(
            top1=answers.estimate(answers.right, answers.is_known),
            precision=answers.estimate(answers.right, is_answered),
            answered=answers.estimate(is_answered, answers.weights > 0),
            images=int(answers.is_real.sum()),
            scenes=len(np.unique(answers.scenes[answers.is_real])),
            reachable=reachable,
        )

    def summary(self) -> dict[str, Any]:
        figures = {"top1": self.top1, "precision": self.precision, "answered": self.answered}
        return {
            **{name: figure and figure.mean for name, figure in figures.items()},
            "intervals": {name: [figure.low, figure.high] for name, figure in figures.items() if figure},
            "images": self.images,
            "scenes": self.scenes,
            "reachable": self.reachable and dict(zip(("precision", "answered"), self.reachable, strict=True)),
        }

    @classmethod
    def parse(cls, summary: dict[str, Any]) -> Self:
        figures = {name: Estimate(summary[name], *ends) for name, ends in summary["intervals"].items()}
        reachable = summary["reachable"] and tuple(summary["reachable"].values())
        return cls(**figures, images=summary["images"], scenes=summary["scenes"], reachable=reachable)


@dataclass(frozen=True)
class Calibration:
    """How an index names its queries.

    Attributes:
        source: What it was fitted on.
        precision: The share of the answers that should be right.
        threshold: The lowest probability at which a result is `known`.
        origin: The DATA and the split of the held-out images, if it was fitted on any.
        verified: The calibration for queries whose keypoints are compared, if that helps. Vectors have none.
        tried_at: How many images the index had when keypoints were last tried.
    """

    source: Source
    precision: float
    threshold: float
    rule: Rule
    expected: Expected = Expected()
    origin: str | None = None
    verified: "Calibration | None" = None
    tried_at: int = 0

    @classmethod
    def fit(
        cls,
        evidence: Evidence,
        source: Source,
        precision: float,
        centre: np.ndarray | None = None,
        earlier: "Calibration | None" = None,
    ) -> Self:
        """Fit it. The `earlier` rule and threshold stay unless the evidence clearly speaks against them."""
        is_synthetic = source == "synthetic views"
        rule = _rule_from_views(evidence, centre) if is_synthetic else _fit_rule(evidence, centre)
        if is_synthetic or (earlier and earlier.source == "synthetic views"):
            earlier = None
        if earlier and _still_fits(earlier.rule, rule, evidence):
            rule = earlier.rule
        least = min(0.5, precision)  # An answer that is more likely wrong than right counts only if that was asked for.
        guess = max(2 * precision - 1, least)  # If the probabilities are spread evenly, those above it have that mean.
        if evidence.is_asked.sum() < FEWEST_IMAGES:
            return cls("too few images", precision, guess, rule)

        answers = _Answers.of(evidence, rule)
        if is_synthetic:
            return cls(source, precision, guess, rule, Expected.of(answers, guess))
        sufficient = answers.probabilities[answers.precisions() >= precision]
        threshold = min(max(least, float(sufficient[-1])), ONLY_COPIES - 1e-6) if len(sufficient) else ONLY_COPIES
        calibration = cls(source, precision, threshold, rule, Expected.of(answers, threshold))
        if earlier and rule is earlier.rule and earlier.precision == precision and len(sufficient):
            kept = replace(calibration, threshold=earlier.threshold, expected=Expected.of(answers, earlier.threshold))
            if kept._is_about_as_good_as(calibration):
                return kept
        return calibration

    def with_keypoints(self, evidence: Evidence, is_presumed: bool = False) -> Self:
        """Add `verified`, if keypoints make the truth more probable: clearly, unless their use `is_presumed`.

        `evidence` has their support.
        """
        if evidence.is_asked.sum() < FEWEST_IMAGES or not evidence.support.any():
            return self
        verified = type(self).fit(evidence, self.source, self.precision, self.rule.centre)
        blind = replace(evidence, support=np.zeros_like(evidence.support))
        without = type(self).fit(blind, self.source, self.precision, self.rule.centre).rule
        measured = evidence.at(evidence.weights > 0)
        gains = _chance_of_truth(measured, verified.rule) - _chance_of_truth(measured, without)
        gain = estimate(gains / 2 + 0.5, measured.scenes, _with_unknown_share(measured.weights, measured.stands_in))
        if (is_presumed and gain.mean > 0.5) or (gain.low > 0.5 and 2 * gain.mean - 1 >= _WORTHWHILE):
            return replace(self, verified=replace(verified, origin=self.origin))
        return self

    def _is_about_as_good_as(self, other: Self) -> bool:
        """Return whether its precision is within a point of the aim, and it may answer as many as `other`."""
        precision, answered, others = self.expected.precision, self.expected.answered, other.expected.answered
        return bool(
            precision
            and answered
            and others
            and precision.mean >= self.precision - 0.01
            and answered.high >= others.mean
        )

    @property
    def shortfall(self) -> str | None:
        """Say why it cannot promise its precision, if it cannot."""
        if self.verified:
            return self.verified.shortfall
        if self.source == "too few images":
            return (
                f"The index has too few images to calibrate. That takes {FEWEST_IMAGES} that its model has not "
                "learned from, of classes that also have an image from another scene. Its probabilities are a guess "
                "until you add such images, or run `kspd index calibrate` with labelled photographs of another day."
            )
        if not self.expected.reachable:
            return None
        precision, answered = self.expected.reachable
        return (
            f"No threshold gives a precision of {100 * self.precision:g}% on held-out images, so the index calls every "
            f"new photograph unknown. Its labels are still its best guesses. The most that it reaches is "
            f"{int(100 * precision)}%, for {answered:.0%} of the queries. Ask for less with `kspd index calibrate "
            "--precision`, add photographs of other scenes, or use a better model."
        )

    def summary(self) -> dict[str, Any]:
        """Describe how a picture is answered."""
        if self.verified:
            return self.verified.summary()
        aim = {
            "keypoints": self.rule.trust > 0,
            "calibrated_on": self.source,
            "precision": self.precision,
            "threshold": self.threshold,
        }
        return aim | {"expected": self.expected.summary()}
