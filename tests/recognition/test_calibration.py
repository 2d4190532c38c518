"""Calibration, on made-up vectors whose classes overlap."""

import numpy as np
import pytest

from kspd_retrieval._recognition import (
    Calibration,
    Classifier,
    ClassSums,
    Evidence,
    HeldOut,
    Images,
    Rule,
    calibration_error,
)
from tests.index.vectors import around

CLASSES = 20


def labels_of(numbers):
    return np.array([f"class{number}" for number in numbers], object)


def images_of(numbers, scenes):
    return Images(labels_of(numbers), scenes, np.full(len(numbers), ""))


def evidence_of(noise, seed=0, each=40, learned=()):
    """Ten images of each class are stored, and the others are asked for."""
    numbers = np.tile(np.arange(CLASSES), 10 + each)
    is_asked = np.arange(len(numbers)) >= 10 * CLASSES
    images = images_of(numbers, np.arange(len(numbers)))
    vectors = np.vstack([around(numbers[~is_asked], 0, noise), around(numbers[is_asked], seed + 1, noise)])
    asked = images.asked(vectors, is_asked, ~is_asked, learned)
    return Evidence.joined([asked, asked.as_unknown()])


def answers(calibration, noise):
    """Ask for new images, one in twenty of an unknown class. Return the probabilities, and which were right."""
    stored = np.tile(np.arange(CLASSES), 10)
    asked = np.concatenate([np.tile(np.arange(CLASSES), 190), np.arange(100, 300)])
    classifier = Classifier(ClassSums.of(labels_of(stored), around(stored, 0, noise)), calibration.rule)
    shortlist = classifier.shortlist(classifier.scores(around(asked, 99, noise)), 8)
    return calibration.rule.probabilities(shortlist)[:, 0], shortlist.labels[:, 0] == labels_of(asked)


@pytest.mark.parametrize(("noise", "precision"), [(1.0, 0.95), (1.4, 0.9), (1.4, 0.8)])
def test_what_is_expected_comes_true_on_new_queries(noise, precision):
    calibration = Calibration.fit(evidence_of(noise), "own images", precision)
    probabilities, right = answers(calibration, noise)
    is_answered, expected = probabilities >= calibration.threshold, calibration.expected
    assert calibration_error(probabilities, right) < 0.04
    assert right[is_answered].mean() > precision - 0.03
    assert expected.precision.low - 0.01 < right[is_answered].mean() < expected.precision.high + 0.01
    assert expected.answered.mean == pytest.approx(is_answered.mean(), abs=0.05)
    assert expected.top1.mean == pytest.approx(right[:-200].mean(), abs=0.05)
    assert calibration.shortfall is None


def test_a_class_that_is_added_from_one_image_holds_its_own_against_the_learned_ones():
    learned = set(labels_of(range(CLASSES)))
    rule = Calibration.fit(evidence_of(1.0, learned=learned), "own images", 0.9).rule
    stored, asked = np.r_[np.tile(np.arange(CLASSES), 50), 20:25], np.tile(np.arange(25), 40)
    sums, queries = ClassSums.of(labels_of(stored), around(stored, 0, 1.0)), around(asked, 9, 1.0)

    def accuracies(rule):
        classifier = Classifier(sums, rule, learned)
        right = classifier.shortlist(classifier.scores(queries), 1).labels[:, 0] == labels_of(asked)
        return np.array([right[asked < CLASSES].mean(), right[asked >= CLASSES].mean()])

    on_learned, on_added = accuracies(rule) - accuracies(Rule())
    assert on_added > 0.05 and on_learned > -0.05


def test_a_precision_that_is_out_of_reach_answers_nothing_and_says_what_can_be_had():
    evidence = evidence_of(noise=3)
    calibration = Calibration.fit(evidence, "own images", 0.9)
    assert answers(calibration, 3)[0].max() < calibration.threshold
    assert (calibration.expected.precision, calibration.expected.answered.mean) == (None, 0)

    reachable, _ = calibration.expected.reachable
    assert f"The most that it reaches is {int(100 * reachable)}%" in calibration.shortfall
    assert Calibration.fit(evidence, "own images", int(100 * reachable) / 100).shortfall is None


def test_a_calibration_stays_until_the_evidence_speaks_against_it():
    first = Calibration.fit(evidence_of(1.2), "own images", 0.9)
    alike = Calibration.fit(evidence_of(1.2, each=42), "own images", 0.9, earlier=first)
    harder = Calibration.fit(evidence_of(2), "own images", 0.9, earlier=first)
    assert (alike.rule, alike.threshold) == (first.rule, first.threshold)
    assert alike.expected.images == 42 * CLASSES
    assert harder.rule != first.rule


def test_a_class_that_lost_its_asked_images_is_not_given_away_by_its_size():
    numbers = np.repeat(range(60), 3)
    images, noise = images_of(numbers, np.arange(180)), around(np.arange(1000, 1180))
    parts = [images.asked(noise, is_asked, ~is_asked, ()) for is_asked in (np.arange(180) % 9 == n for n in range(9))]
    assert Calibration.fit(Evidence.joined(parts), "own images", 0.9).expected.top1.mean < 0.06


def test_held_out_predictions_are_stored_whole_and_follow_a_merge():
    evidence, numbers = evidence_of(1, each=2), np.arange(CLASSES)
    stored = HeldOut.parse(HeldOut.of("print", images_of(numbers, numbers), [evidence]).as_bytes())
    for name, array in vars(evidence).items():
        np.testing.assert_array_equal(getattr(stored.evidence, name), array)

    merged = stored.renamed({"class0": "class1"})
    is_merged = (merged.evidence.labels == "class1") & np.isfinite(merged.evidence.cosines)
    assert merged.class_sizes["class1"] == 2
    assert is_merged.sum(1).max() == 1
