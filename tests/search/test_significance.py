import numpy as np
import pytest
from scipy.stats import binomtest, bootstrap

from kspd_retrieval._search import estimate, paired_difference


def test_the_interval_is_scipys_paired_one():
    rng = np.random.default_rng(0)
    theirs = rng.random(500) < 0.6
    ours = np.where(rng.random(500) < 0.1, rng.random(500) < 0.9, theirs).astype(float)
    expected = bootstrap((ours, theirs), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=rng)
    found = paired_difference(np.append(ours, np.nan), np.append(theirs, 1.0), np.arange(501))
    assert found.mean == pytest.approx(ours.mean() - theirs.mean())
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.003)


@pytest.mark.parametrize("right", [0, 150, 399, 400])
def test_without_bursts_the_interval_is_wilson_s(right):
    found = estimate((np.arange(400) < right).astype(float), np.arange(400))
    assert (found.low, found.high) == pytest.approx(binomtest(right, 400).proportion_ci(method="wilson"), abs=1e-3)


def test_repeating_each_query_within_its_scene_narrows_no_interval():
    ours, theirs = (np.random.default_rng(0).random((2, 40)) < 0.7).astype(float)
    once, repeated = np.arange(40), np.repeat(range(40), 10)
    assert vars(estimate(ours[repeated], repeated)) == pytest.approx(vars(estimate(ours, once)))
    assert paired_difference(ours[repeated], theirs[repeated], repeated) == paired_difference(ours, theirs, once)


def test_with_bursts_of_uneven_sizes_the_interval_holds_the_truth_nine_times_in_ten():
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        scenes = np.repeat(range(25), rng.integers(1, 20, 25))
        found = estimate((rng.random(len(scenes)) < rng.beta(2, 0.5, 25)[scenes]).astype(float), scenes)
        held.append(found.low <= 0.8 <= found.high)
    assert 0.9 < np.mean(held) < 0.995
