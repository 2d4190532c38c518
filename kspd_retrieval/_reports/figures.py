"""Measured figures, with their intervals, their meanings and what they were measured on."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from .._search import Estimate
from .pages import Section
from .tables import aligned, figure, isolated

_CLASSES_SHOWN = 500
_MEANINGS = {
    "top1": "The share of the images to which the classifier gives the right class.",
    "map@r": "How well all of a query's class is ranked first: 100% if its R images are the first R matches.",
    "map": "The mean of the precision at each image of the query's class, over the whole ranking.",
    "queries": "The number of images that were searched for.",
    "skipped": "The number of images that could not be read.",
}


def interval(estimate: Estimate) -> str:
    return f"{100 * estimate.low:.1f} to {100 * estimate.high:.1f}"


def counted(images: int, scenes: int, kind: str = "images") -> str:
    """Return words such as "781 test images, from 64 scenes"."""
    return f"{images:,} {kind}" + (f", from {scenes:,} scene{'s' * (scenes > 1)}" if scenes < images else "")


def meaning_of(name: str) -> str:
    if name in _MEANINGS:
        return _MEANINGS[name]
    k = name.removeprefix("recall@")
    where = "as their first match" if k == "1" else f"among their first {k} matches"
    return f"The share of the queries that have an image of their own class {where}."


class Figures(dict[str, float]):
    """Metrics by name. `basis` is a sentence on what they were measured on, or on why there are none."""

    def __init__(self, values: Mapping[str, float], intervals: Mapping[str, Estimate], basis: str) -> None:
        super().__init__(values)
        self.intervals, self.basis = intervals, basis

    def rows(self) -> list[list[str]]:
        """Return each figure's name, value and interval."""
        ranges = {name: interval(estimate) for name, estimate in self.intervals.items()}
        return [[name, figure(value), ranges.get(name, "")] for name, value in self.items()]

    def as_text(self) -> str:
        if not self:
            return self.basis
        table = aligned([[name, value, ends and f"({ends})"] for name, value, ends in self.rows()])
        return f"{table}\n{self.basis} The brackets give 95% intervals."

    def as_section(self, meanings: Mapping[str, str] | None = None) -> Section:
        table = [["figure", "value", "95% interval", "meaning"]]
        for name, *cells in self.rows():
            table.append([name.strip(), *cells, meanings[name] if meanings else meaning_of(name)])
        note = "The interval is where the figure would probably lie on many more scenes of the same kind."
        return Section("Figures", f"{self.basis} {note}", table=table)


def classes_section(truths: Sequence[str], guesses: Sequence[str | None], note: str = "") -> Section:
    """Return a table of how many of each class's queries were named correctly, the worst class first."""
    guessed: dict[str, Counter[str | None]] = defaultdict(Counter)
    for truth, guess in zip(truths, guesses, strict=True):
        guessed[truth][guess] += 1
    shares = {label: np.divide(counts[label], counts.total()) for label, counts in guessed.items()}
    table = [["class", "right", "queries", "taken for"]]
    for label in sorted(shares, key=lambda label: (shares[label], label))[:_CLASSES_SHOWN]:
        mistakes = [(other, count) for other, count in guessed[label].most_common(4) if other not in (label, None)]
        others = ", ".join(f"{isolated(str(other))} ({count})" for other, count in mistakes[:3])
        table.append(
            [label, figure(float(shares[label])), f"{guessed[label][label]:,} of {guessed[label].total():,}", others]
        )
    if len(shares) > _CLASSES_SHOWN:
        note += f" These are the worst {_CLASSES_SHOWN} of {len(shares):,}."
    return Section("The classes, from worst to best", note.strip(), table=table)
