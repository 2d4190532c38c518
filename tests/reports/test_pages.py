"""Every page, in a real browser."""

import sys

import pytest

from kspd_retrieval._reports import plots
from kspd_retrieval._search import Estimate
from tests.browsers import CHROMIUM, chromium
from tests.photographs import TINY, words, write_picture

NAME = "<img src=x onerror=alert(1)>"


@pytest.mark.skipif(not CHROMIUM or sys.platform == "win32", reason="needs Chromium, and < in file names")
def test_names_stay_text_and_pages_fit_a_phone_and_ask_for_nothing(kspd, drawn_plots, tmp_path):
    data, out = tmp_path / NAME, tmp_path / "out"
    for number, label in enumerate([NAME, "a_very_long_name_" * 8, "$x^$ 車"]):
        for i in range(8):  # Two classes look alike, so that the report has mistakes to show.
            write_picture(data / label / f"{NAME}{i}.jpg", number // 2, 10 * number + i)
    settings, query = words(TINY | {"data.val_fraction": 0.4}), data / NAME / f"{NAME}0.jpg"
    for command in (
        ["train", "cpu", f"data.root={data}", *settings, "--out", out / "run"],
        ["predict", out / "run", data, "--html", out / "predictions.html"],
        ["index", "build", out / "index", data, "--model", out / "run"],
        ["index", "query", out / "index", query, "--rerank", "keypoints", "--html", out / "results.html"],
        ["index", "evaluate", out / "index", data, "--html", out / "evaluation.html"],
        ["audit", data, "--model", out / "run", "--html", out / "audit.html"],
        ["compare", data, *settings, "train.epochs=0", "--pools", "avg", "--seeds", 1, "--out", out / "pools"],
    ):
        assert kspd(*command)[0] == 0

    pages, events = sorted(out.rglob("*.html")), []
    assert len(pages) == 6
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 740})
        page.on("dialog", lambda dialog: events.append(dialog.message) or dialog.dismiss())
        page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
        for file in pages:
            page.goto(file.as_uri())
            assert NAME in page.inner_text("body")
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
            widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert min(widths) > 0
    assert events == [file.as_uri() for file in pages]


def test_a_plot_of_intervals_shows_each_whole(drawn_plots, monkeypatch):
    monkeypatch.setattr(plots, "_uri", lambda axes: axes.get_xlim())
    low, high = plots.intervals("top1", {"avg": Estimate(0.74, 0.61, 0.84), "kspd": Estimate(0.85, 0.76, 0.92)})
    assert low < 61 and high > 92
