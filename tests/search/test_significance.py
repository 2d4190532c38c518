import numpy as np
import pytest
from scipy.stats import bootstrap

from kspd_retrieval._search import paired_difference


def test_the_interval_is_scipys_paired_one():
    rng = np.random.default_rng(0)
    theirs = rng.random(500) < 0.6
    ours = np.where(rng.random(500) < 0.1, rng.random(500) < 0.9, theirs).astype(float)
    expected = bootstrap((ours, theirs), lambda a, b: a.mean() - b.mean(), paired=True, method="percentile", rng=rng)
    found = paired_difference(np.append(ours, np.nan), np.append(theirs, 1.0))
    assert found.mean == pytest.approx(ours.mean() - theirs.mean())
    assert (found.low, found.high) == pytest.approx(tuple(expected.confidence_interval), abs=0.003)
