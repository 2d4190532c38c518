"""The parts' shares, on vectors whose best mixture is known."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from kspd_retrieval._data import View
from kspd_retrieval._embedding.weighing import best_shares, left_out_margins, new_class_precisions, sample_to_weigh
from kspd_retrieval._pooling import unit

TARGETS = torch.arange(240) % 12
ALONE = torch.arange(240)
SCORES = {
    "seen": lambda gram: left_out_margins(gram, TARGETS, ALONE),
    "unseen": lambda gram: new_class_precisions(gram, TARGETS, ALONE, 4),
}


def part(signal):
    return unit(signal * torch.randn(12, 100)[TARGETS] + torch.randn(240, 100)).double()


@pytest.mark.parametrize("protocol", SCORES)
def test_the_part_that_knows_the_classes_gets_the_share(protocol):
    score = SCORES[protocol]
    assert best_shares([part(0), part(0.3)], 2, score)[1] >= 0.75
    assert best_shares([part(0.3), part(0)], 2, score)[0] == 0.75
    assert best_shares([part(0), part(0), part(0.3)], 2, score)[2] >= 0.75
    assert best_shares([part(0.3), part(0)], 1, score) == [0.75, 0.25]


@pytest.mark.parametrize("protocol", SCORES)
def test_equally_good_parts_keep_even_shares(protocol):
    assert best_shares([part(0.3), part(0.3)], 2, SCORES[protocol]) == [0.5, 0.5]


def test_the_margins_are_those_of_regressions_that_left_the_scene_out():
    x, targets, scenes = part(0.3)[:36], TARGETS[:36], torch.arange(36) // 5
    margins = []
    for i, target in enumerate(targets):
        others = scenes != scenes[i]
        scores = Ridge(0.3, fit_intercept=False).fit(x[others], np.eye(12)[targets[others]]).predict(x[[i]])[0]
        margins.append(scores[target] - np.delete(scores, target).max())
    expected = np.tanh(4 * np.array(margins) / np.std(margins, ddof=1))
    np.testing.assert_allclose(left_out_margins(x @ x.T, targets, scenes), expected, atol=1e-5)


def test_new_classes_are_searched_by_cosine_when_nothing_is_whitened():
    x, expected = part(0.3), []
    for i, target in enumerate(TARGETS):
        others = (target % 2 == TARGETS % 2) & (torch.arange(240) != i)
        hits = (TARGETS[others][(x[others] @ x[i]).argsort(descending=True)] == target)[:19].tolist()
        expected.append(sum(sum(hits[: rank + 1]) / (rank + 1) for rank in range(19) if hits[rank]) / 19)
    np.testing.assert_allclose(new_class_precisions(x @ x.T, TARGETS, ALONE, 0), expected, atol=5e-3)


def test_among_thousands_of_classes_the_sample_has_whole_ones_and_no_mirror_images():
    targets = np.concatenate([np.arange(9000) // 3, np.arange(3000, 4000)])
    views = [View(f"{i}.jpg", flip) for flip in (False, True) for i in range(len(targets))]
    chosen = sample_to_weigh(views, np.tile(targets, 2))
    assert chosen.max() < 9000
    assert np.bincount(np.bincount(targets[chosen]))[3] == 1024 // 3
