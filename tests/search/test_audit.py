import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.cluster.hierarchy import fcluster, linkage

from kspd_retrieval._search.grouping import average_linkage, members_of
from kspd_retrieval._search.suspects import outliers, wrong_labels
from kspd_retrieval._workflows.duplicates import same_bytes, same_picture
from tests.index.vectors import DIM, around
from tests.photographs import write_classes, write_picture


def test_each_suspect_is_judged_by_a_regression_on_all_the_others():
    classes = np.repeat(range(4), 15)
    vectors, given = around(classes), classes.copy()
    given[[3, 20]], given[[50, 51]] = given[[20, 3]], 2
    sizes = np.bincount(given)
    targets, expected = np.eye(4)[given] * np.sqrt(np.median(sizes) / sizes), {}
    for i in range(60):
        x, y = np.delete(vectors, i, 0).astype(float), np.delete(targets, i, 0)
        scores = vectors[i] @ np.linalg.solve(x.T @ x + 3 * 60 / DIM * np.eye(DIM), x.T @ y)
        if scores.argmax() != given[i] and scores.max() > 0:
            expected[i] = (str(scores.argmax()), pytest.approx(scores.max() - 2 * scores[given[i]], abs=1e-4))
    found = wrong_labels(vectors, [str(number) for number in given])
    assert {s.position: (s.suggested, s.score) for s in found} == expected
    assert {s.position for s in found[:4]} == {3, 20, 50, 51}


def test_an_image_alone_in_its_class_is_no_suspect():
    assert wrong_labels(around([0] * 10), ["a"] * 9 + ["b"]) == []


@pytest.mark.parametrize("threshold", [0.2, 0.5, 0.7])
def test_the_groups_are_those_of_scipy(threshold):
    vectors = around(np.repeat(range(15), 10))
    expected = fcluster(linkage(vectors.astype(float), "average", "cosine"), 1 - threshold, "distance")
    found = members_of(average_linkage(vectors, threshold))
    assert len(found) > 3 and [g.tolist() for g in found] == [g.tolist() for g in members_of(expected)]


def test_only_what_lies_far_under_the_rest_is_an_outlier():
    assert outliers(np.array([0.6, 0.2, 0.62, 0.58, 0.9, 0.61, 0.05, 0.59])).tolist() == [6, 1]
    assert outliers(np.array([0.9] * 9 + [0.89])).tolist() == []


def test_a_smaller_picture_is_a_copy_and_another_colour_is_not(tmp_path):
    paths = [tmp_path / f"{name}.png" for name in ("black", "navy", "grey", "small")]
    for path in paths[:3]:
        ImageDraw.Draw(picture := Image.new("RGB", (200, 200), "white")).ellipse((40, 20, 160, 150), path.stem)
        picture.save(path)
    Image.open(paths[1]).reduce(2).save(paths[3])
    numbers = same_picture(paths, around([0] * 4, noise=0.1), same_bytes(paths))
    assert [group.tolist() for group in members_of(numbers)] == [[1, 3]]


def test_an_audit_finds_what_was_planted(kspd, run, tmp_path):
    train = write_classes(tmp_path / "photos/train", 4, 8)
    wrong = (train / "class0/3.jpg").rename(train / "class2/wrong.jpg")
    leaked = write_picture(tmp_path / "photos/test/class1/leaked.png", 1, 50)
    Image.open(train / "class1/0.jpg").save(leaked)
    shutil.copy(wrong, twin := train / "class2/twin.jpg")
    (train / "class3/damaged.jpg").write_text("no image")
    status, out, err = kspd("audit", tmp_path / "photos", "--model", run, "--json")
    found = json.loads(out)
    assert status == 0 and "fitted again without them" in err
    first = {(s["path"], s["label"], s["suggested"]) for s in found["mislabelled"][:2]}
    assert first == {(str(path), "class2", "class0") for path in (wrong, twin)}
    copies = [{str(leaked), str(train / "class1/0.jpg")}, {str(wrong), str(twin)}]
    assert all(any(pair <= set(paths) for paths in found["duplicates"]) for pair in copies)
    assert [str(leaked) in paths for paths in found["across_splits"]] == [True]
    assert (found["images"], found["groups"], len(found["skipped"])) == (34, [], 1)


@pytest.mark.parametrize("kinds", [1, 3])
def test_unlabelled_photographs_are_grouped(kinds, kspd, pretrained, tmp_path):
    each = 1 if kinds == 1 else 6
    for number in range(kinds * each):
        write_picture(tmp_path / f"photos/{number // each}-{number}.jpg", number // each, number)
    status, out, _ = kspd("audit", tmp_path / "photos", "--image-size", 96, "--json", "--html", tmp_path / "audit.html")
    groups = [sorted(path.rpartition("/")[2][0] for path in paths) for paths in json.loads(out)["groups"]]
    assert (status, sorted(groups)) == (0, [[str(kind)] * 6 for kind in range(kinds) if each > 1])


def test_the_text_has_only_the_findings_that_apply(kspd, pretrained, photos):
    labelled = kspd("audit", photos, "--image-size", 64)[1]
    unlabelled = kspd("audit", photos / "train/class0", "--image-size", 64)[1]
    for heading in ("Likely wrong labels", "span splits"):
        assert heading in labelled and heading not in unlabelled
    assert "Groups of" in unlabelled and "Groups of" not in labelled
