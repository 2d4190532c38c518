"""Drawing plots. Each public function returns a PNG as a data URI.

Class names are never drawn in a plot, because Matplotlib's font lacks many writing systems. They go
in the page's HTML instead, where the browser can show them.
"""

import io
from collections.abc import Mapping, Sequence
from itertools import cycle, groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .._search import Estimate
from .pictures import data_uri

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")
_PHASE_TINTS = ("#e6e6e6", "#e3f0fa", "#fbeccb")


def _axes(title: str, height: float = 3.0) -> Axes:
    """New axes, made without pyplot, so they need no display and leave the user's plots alone."""
    axes = Figure((4.4, height), layout="constrained").subplots()
    axes.set_title(title, fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _uri(axes: Axes) -> str:
    assert isinstance(axes.figure, Figure)
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=150)
    return data_uri(buffer.getvalue(), "png")


def curves(
    title: str,
    history: Sequence[Mapping[str, float]],
    names: Sequence[str],
    phases: Sequence[str],
) -> str:
    """Plot the figures `names` over the epochs. `phases` has the phase of each row of `history`."""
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
    axes.figure.legend(
        handles=bands,
        loc="outside lower center",
        ncols=len(bands),
        frameon=False,
        fontsize=8,
    )


def scatter(title: str, points: np.ndarray, classes: np.ndarray) -> str:
    """Plot `points` (n, d) on their first two principal axes, coloured by `classes` (n,)."""
    from sklearn.utils.extmath import randomized_svd

    left_vectors, singular_values, _ = randomized_svd(points - points.mean(0), 2, random_state=0)
    missing_axes = 2 - len(singular_values)
    x, y = np.pad(left_vectors * singular_values, ((0, 0), (0, missing_axes))).T
    # The points are drawn in a random order, so that no class hides the others.
    order = np.random.default_rng(0).permutation(len(points))
    colours = np.array(COLOURS)[classes[order]]
    size = 6 if len(points) > 300 else 22
    axes = _axes(title, 3.6)
    axes.scatter(x[order], y[order], size, colours, linewidths=0)
    axes.set(xticks=[], yticks=[])
    return _uri(axes)


def intervals(title: str, estimates: Mapping[str, Estimate], from_zero: bool = False) -> str:
    """Plot each name's mean and interval, in percent. With `from_zero`, a line marks 0."""
    axes = _axes(title, 1.1 + 0.3 * len(estimates))
    means, lows, highs = 100 * np.array([(each.mean, each.low, each.high) for each in estimates.values()]).T
    axes.plot(means, list(estimates), "o", color=COLOURS[0])
    axes.plot([lows, highs], [range(len(means))] * 2, "|-", color=COLOURS[0])
    axes.set_ylim(len(means) - 0.5, -0.5)
    if from_zero:
        axes.axvline(0, color="grey", linestyle="--", linewidth=1)
    # The axis spans ten points or more, so that a small difference looks as small as it is.
    low, high = axes.get_xlim()
    spare = max(0, 10 - (high - low)) / 2
    axes.set_xlim(low - spare, high + spare if from_zero else min(high + spare, 100.5))
    axes.grid(alpha=0.3)
    return _uri(axes)


def reliability(title: str, counts: np.ndarray, claimed: np.ndarray, found: np.ndarray) -> str:
    """Plot how often the answers were right against their stated probability.

    Each array has one value for each bin of probabilities. A point's area grows with its count.

    Args:
        counts: The number of queries.
        claimed: Their mean probability.
        found: The share of them that was right.
    """
    axes = _percent_axes(title, "probability given", "share that was right")
    axes.plot([0, 1], [0, 1], color="grey", linestyle="--", linewidth=1)
    areas = 10 + 500 * counts / counts.sum()
    axes.scatter(claimed, found, areas, COLOURS[0], alpha=0.7, linewidths=0, clip_on=False)
    axes.set_ylim(0, 1)
    return _uri(axes)


def _percent_axes(title: str, xlabel: str, ylabel: str) -> Axes:
    axes = _axes(title, 3.6)
    axes.set(xlabel=xlabel, ylabel=ylabel, xlim=(0, 1))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return axes
