import pytest

import kspd_retrieval as kr
from tests.photographs import write_classes, write_picture


@pytest.mark.parametrize(("misspelt", "warning"), [(1, "leaves out 2 queries"), (2, "share no class")])
def test_classes_that_the_train_split_lacks_are_named(misspelt, warning, model_folder, tmp_path, caplog):
    for seed, split in enumerate(("train", "test")):
        write_classes(tmp_path / split, 2, 2, seed)
    for number in range(misspelt):
        (tmp_path / f"test/class{number}").rename(tmp_path / f"test/klass{number}")
    kr.evaluate(model_folder, tmp_path)
    assert warning in caplog.text and "klass0" in caplog.text


def test_a_query_does_not_find_its_own_file_through_a_link(model_folder, tmp_path):
    for label in ("a", "b"):
        for number in range(2):  # Each image has its twin in the other class.
            write_picture(tmp_path / f"photos/{label}/{number}.jpg", number, seed=ord(label))
    (tmp_path / "link").symlink_to(tmp_path / "photos")
    direct, linked = (kr.evaluate(model_folder, tmp_path / "photos", tmp_path / name) for name in ("photos", "link"))
    assert linked == direct and direct["recall@1"] < 1


def test_an_empty_split_means_all_the_queries(model_folder, photos):
    assert kr.evaluate(model_folder, photos, photos / "train", split="")["queries"] == 36


def test_unseen_classes_take_no_gallery(model_folder, photos):
    with pytest.raises(kr.KSPDError, match="search each other"):
        kr.evaluate(model_folder, photos, photos, protocol="unseen")
