"""The name that a query gets, and its probability."""

import numpy as np
import pytest

import kspd_retrieval as kr
from kspd_retrieval._index import naming
from kspd_retrieval._recognition import calibration_error
from tests.index.vectors import around, vectors_of


@pytest.fixture
def build(write_classes, model_folder, tmp_path):
    def build(classes, name="index", **options):
        file = write_classes(tmp_path / f"{name}.npz", classes)
        return kr.Index.build(tmp_path / name, file, model_folder, **options)

    return build


def answers(results):
    return [(r.label, r.known, pytest.approx(r.probability, abs=1e-4)) for r in results]


def test_the_scores_are_those_of_the_formula(build, tmp_path):
    classes = np.repeat([0, 1, 2], [30, 3, 1])
    index, stored, query = build(classes), around(classes).astype(float), around([1], seed=5, noise=2)[0]
    rule = index._store.read(naming.stored_calibration, index._store).rule
    offset, if_added, _, for_smallness = rule.biases
    scores = []
    for number in range(3):
        mean, size = stored[classes == number].mean(0), (classes == number).sum()
        cosine = query @ mean / np.linalg.norm(mean)
        scores.append(rule.sharpness * cosine + offset + if_added + for_smallness / np.sqrt(size))
    odds = np.exp([*scores, 0])
    result = index.query(query)
    expected = {f"class{number}": odds[number] / odds.sum() for number in range(3)}
    assert {c.label: c.probability for c in result.candidates} == pytest.approx(expected, rel=1e-3)
    assert (result.label, result.probability) == (result.candidates[0].label, result.candidates[0].probability)
    assert result.confidence == pytest.approx(odds[:3].max() / odds[:3].sum(), rel=1e-3)


def test_a_class_of_one_image_is_named_beside_large_ones(build):
    index, asked = build(np.repeat(range(12), [40, 1] * 6)), np.repeat(range(12), 30)
    right = np.array([r.label for r in index.search(around(asked, seed=1))]) == [f"class{n}" for n in asked]
    assert min(right[asked % 2 == 0].mean(), right[asked % 2 == 1].mean()) > 0.65


@pytest.mark.parametrize("preset", ["exact", "hnsw", "ivf-sq"])
@pytest.mark.parametrize("all_scored_up_to", [10_000, 0])
def test_the_answer_depends_on_neither_k_nor_the_batch(preset, all_scored_up_to, build, monkeypatch):
    monkeypatch.setattr(naming, "ALL_SCORED_UP_TO", all_scored_up_to)
    index, queries = build(np.repeat(range(30), 20), preset=preset), around(np.arange(40), seed=1)
    expected = answers(index.search(queries))
    assert np.mean([label == f"class{n}" for n, (label, *_) in enumerate(expected[:30])]) > 0.7
    assert answers(index.search(queries, 1)) == answers(index.search(queries, 200)) == expected
    assert answers(index.search(queries, 3, one_per_label=True)) == expected
    assert answers([index.query(query, rerank="qe") for query in queries[:5]]) == expected[:5]


def test_a_stored_image_gets_its_own_label_however_odd(index):
    assert [r.label for r in index.search(vectors_of(range(50)))] == [f"label{n % 7}" for n in range(50)]


def test_leaving_itself_out_is_like_not_being_there(build, write_classes, tmp_path, monkeypatch):
    monkeypatch.setattr("kspd_retrieval._index.naming._CHANGED_SHARE", 1)
    classes = np.repeat(range(6), [1, 2, 10, 10, 10, 10])
    index, queries = build(classes), around(classes)
    for i in (0, 1, 20):
        left_out = index.query(queries[i], exclude_self=True)
        index.remove(f"/photos/0/{i}.jpg")
        absent = index.query(queries[i])
        assert [m.id for m in left_out.matches] == [m.id for m in absent.matches]
        assert answers([left_out]) == answers([absent])


def test_the_figures_are_those_of_the_answers(build, write_classes, tmp_path):
    index, asked = build(np.repeat(range(8), 5)), np.tile(np.arange(10), 12)
    found = index.evaluate(write_classes(tmp_path / "queries.npz", asked, seed=1))
    results, known = index.search(around(asked, seed=1)), asked < 8
    right = np.array([result.label == f"class{n}" for result, n in zip(results, asked, strict=True)])
    chances = np.array([result.probability for result in results])
    assert (found["queries"], found["unknown"], found["top1"]) == (120, 24, pytest.approx(right[known].mean()))
    assert found["unknown_auroc"] == pytest.approx(np.mean(chances[known, None] > chances[~known]))
    assert found["per_class"] == pytest.approx({f"class{n}": right[asked == n].mean() for n in range(8)})
    assert list(found["per_class"].values()) == sorted(found["per_class"].values())
    assert found["precision"] == pytest.approx(right[[result.known for result in results]].mean())
    assert index.evaluate(tmp_path / "index.npz")["unknown_auroc"] is None
    with pytest.raises(kr.KSPDError, match="spelled alike"):
        index.evaluate(write_classes(tmp_path / "others.npz", [50, 51], seed=1))


def test_the_calibration_error_by_hand():
    chances, right = np.array([0.92, 0.98, 0.25, 1.0]), np.array([True, False, False, True])
    assert calibration_error(chances, right) == pytest.approx((abs(2.9 - 2) + 0.25) / 4)
