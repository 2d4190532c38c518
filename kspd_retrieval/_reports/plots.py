"""Plots as data URIs. Users' names stay out of them, and in the page, where any script renders as text."""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .pictures import data_uri

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_PHASE_TINTS = ("#e6e6e6", "#e3f0fa", "#fbeccb")


def _axes(title: str, height: float = 3.0) -> Axes:
    """A figure without pyplot needs no display, and leaves the user's own plots alone."""
    axes = Figure((4.4, height), layout="constrained").subplots()
    axes.set_title(title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _uri(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
    return data_uri(buffer.getvalue(), "png")


def curves(title: str, history: Sequence[Mapping[str, float]], names: Sequence[str], phases: Sequence[str]) -> str:
    """Plot the figures `names` over the epochs. `phases` names the phase of each row of `history`."""
    axes = _axes(title, height=3.3)
    epochs = range(1, len(history) + 1)
    for name in names:
        label = "total" if name == "loss" else name.removeprefix("val ")
        axes.plot(epochs, [row.get(name, np.nan) for row in history], ".-", label=label)
    if len(names) > 1:
        axes.legend(frameon=False, fontsize=8)
    _shade_phases(axes, phases)
    axes.set(xlabel="epoch, counted over all phases", xlim=(0.5, len(history) + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(useOffset=False)
    if names[0].startswith("val "):
        # The axis spans ten points or more, so that one image's difference looks as small as it is.
        low, high = axes.get_ylim()
        low = min(low, min(high, 1) - 0.1)
        axes.set_ylim(max(-0.005, low), min(high + 0.005, 1.005))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _uri(axes)


def _shade_phases(axes: Axes, phases: Sequence[str]) -> None:
    """Tint the background behind each phase's epochs, and name the phases under the plot."""
    bands = []
    left = 0.5
    for (name, epochs), tint in zip(groupby(phases), cycle(_PHASE_TINTS)):
        right = left + len(list(epochs))
        bands.append(axes.axvspan(left, right, color=tint, linewidth=0, zorder=0, label=name))
        left = right
    axes.figure.legend(handles=bands, loc="outside lower center", ncols=len(bands), frameon=False, fontsize=8)


def scatter(title: str, points: np.ndarray, classes: np.ndarray) -> str:
    """(n, d) on its first two principal axes."""
    from sklearn.utils.extmath import randomized_svd

    left, lengths, _ = randomized_svd(points - points.mean(0), 2, random_state=0)
    x, y = np.pad(left * lengths, ((0, 0), (0, 2 - len(lengths)))).T
    axes, order = _axes(title, 3.6), np.random.default_rng(0).permutation(len(points))
    axes.scatter(x[order], y[order], 6 if len(x) > 300 else 22, np.array(COLOURS)[classes[order]], linewidths=0)
    axes.set(xticks=[], yticks=[])
    return _uri(axes)


def means(title: str, names: Sequence[str], values: Sequence[float], spreads: Sequence[float]) -> str:
    axes = _axes(f"{title}, %", 1.2 + 0.25 * len(names))
    axes.errorbar(100 * np.array(values), names, xerr=100 * np.array(spreads), fmt="o", capsize=3)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    return _uri(axes)


def reliability(title: str, counts: np.ndarray, claimed: np.ndarray, found: np.ndarray) -> str:
    """A point for each group of queries, whose area is its share of them."""
    axes = _shares(title, "probability given", "share that was right")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    axes.scatter(claimed, found, 10 + 500 * counts / counts.sum(), COLOURS[0], alpha=0.7, linewidths=0, clip_on=False)
    axes.set_ylim(0, 1)
    return _uri(axes)


def precision(title: str, probabilities: np.ndarray, right: np.ndarray, answered: np.ndarray, target: float) -> str:
    """As the threshold falls, with a dot where it is now."""
    axes, counts = _shares(title, "share answered", "share of the answers right"), np.arange(1, len(right) + 1)
    precisions = np.cumsum(right[np.argsort(-probabilities)]) / counts
    axes.plot(counts / len(right), precisions, color=COLOURS[0])
    axes.axhline(target, color="grey", linestyle="--", linewidth=1)
    if answered.any():
        axes.plot(answered.mean(), right[answered].mean(), "o", color=COLOURS[4], clip_on=False)
    axes.set_ylim(max(0, min(target, precisions.min()) - 0.05), 1.01)
    return _uri(axes)


def _shares(title: str, across: str, up: str) -> Axes:
    axes = _axes(title, 3.6)
    axes.set(xlabel=across, ylabel=up, xlim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return axes
