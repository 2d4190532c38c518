"""Plots as data URIs. Users' names stay out of them, and in the page, where any script renders as text."""

import io
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .pictures import data_uri

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9")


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


def curves(title: str, history: Sequence[Mapping[str, float]], names: Sequence[str]) -> str:
    axes = _axes(title)
    for name in names:
        label = "total" if name == "loss" else name
        axes.plot(range(1, len(history) + 1), [row.get(name, np.nan) for row in history], ".-", label=label)
    for done, (before, after) in enumerate(pairwise(history), 1):
        if before["stage"] != after["stage"]:
            axes.axvline(done + 0.5, color="grey", linestyle="--", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.ticklabel_format(useOffset=False)
    if names[0].startswith("val "):  # Ten points or more, so that one image's difference looks as small as it is.
        low, high = axes.get_ylim()
        axes.set_ylim(max(-0.005, min(low, min(high, 1) - 0.1)), min(high + 0.005, 1.005))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("epoch, over all stages")
    if len(names) > 1:
        axes.legend(frameon=False, fontsize=8)
    return _uri(axes)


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
