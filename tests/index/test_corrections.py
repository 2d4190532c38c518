"""What a person changes in an index stays, whatever DATA does. Both stores keep this contract."""

import io
import shutil
from pathlib import Path

import pytest

import kspd_retrieval as kr
from tests.index.vectors import everything
from tests.photographs import picture, write_classes, write_picture


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "photos", 3, 3)


@pytest.fixture
def index(place, folder, run):
    return kr.Index.build(place, folder, run, preset="exact")


def labels(index):
    return {path: match.label for path, match in everything(index).items()}


def relabel(index, file, label):
    index.relabel(everything(index)[file].id, label)


def test_corrections_survive_an_add_until_it_overwrites_them(index, folder):
    original = labels(index)
    relabel(index, folder / "class0/0.jpg", "by id")
    index.add_image(folder / "class0/1.jpg", "by file")
    index.add(folder / "class0/2.jpg", label="by option")
    relabel(index, folder / "class1/0.jpg", None)
    index.remove(label="class2")
    corrected = labels(index)

    changes = index.add(folder, prune=True)
    assert labels(index) == corrected
    assert (changes.added, changes.updated, changes.kept, changes.conflicts) == (0, 0, 7, [])

    changes = index.add(folder, overwrite=True)
    assert labels(index) == original
    assert (changes.added, changes.updated) == (3, 4)


def test_corrections_follow_files_that_move(index, folder):
    relabel(index, folder / "class0/0.jpg", "corrected")
    index.remove(folder / "class1/0.jpg")
    moved = folder.rename(folder.with_name("moved"))
    index.add(moved, prune=True)
    assert labels(index)[moved / "class0/0.jpg"] == "corrected"
    assert len(index) == 8


def test_where_both_changed_the_person_wins_and_it_is_listed_once(index, folder):
    relabel(index, folder / "class0/0.jpg", "corrected")
    (folder / "class0/0.jpg").rename(folder / "class1/refiled.jpg")
    index.remove(folder / "class2/0.jpg")
    write_picture(folder / "class2/0.jpg", 2, 77)

    label_conflict, removal_conflict = index.add(folder).conflicts
    assert "refiled.jpg now has the label 'class1' in DATA, but keeps 'corrected'" in label_conflict
    assert "0.jpg has changed in DATA, but a person removed it" in removal_conflict
    assert labels(index)[folder / "class1/refiled.jpg"] == "corrected"
    assert len(index) == 8
    assert index.add(folder).conflicts == []


def test_a_table_still_changes_the_columns_that_no_person_did(index, folder, tmp_path):
    table, file = tmp_path / "stock.csv", folder / "class0/0.jpg"
    table.write_text(f"path,label,price,shelf\n{file},apple,1,top")
    index.add(table)
    index.add_image(file, "pear", meta={"shelf": "low"})
    table.write_text(f"path,label,price,shelf\n{file},apple,2,top")
    assert index.add(table).conflicts == []
    match = everything(index)[file]
    assert (match.label, match.meta) == ("pear", {"price": "2", "shelf": "low"})

    for label in ("pear", "quince"):  # Once the table has caught up, it leads again.
        table.write_text(f"path,label,price,shelf\n{file},{label},2,top")
        index.add(table)
    assert labels(index)[file] == "quince"


def test_a_photograph_that_a_person_added_outlives_its_file(index, folder, model_folder):
    deleted, replaced = folder / "class0/0.jpg", folder / "class1/0.jpg"
    taught = {index.add_image(file, "taught"): file.read_bytes() for file in (deleted, replaced)}
    deleted.unlink()
    write_picture(replaced, 1, 77)

    changes = index.add(folder, prune=True, overwrite=True)
    assert (changes.added, changes.removed, len(changes.conflicts)) == (1, 0, 2)
    index.rebuild(model_folder)
    for id, content in taught.items():
        (match,) = index.query(content, label="taught", k=1).matches
        assert (match.id, match.score) == (id, pytest.approx(1, abs=1e-4))


def test_a_photograph_that_a_person_added_is_not_doubled_when_it_is_filed(index, folder, tmp_path):
    id = index.add_image(write_picture(tmp_path / "new.jpg", 5), "taught")
    shutil.copy(tmp_path / "new.jpg", folder / "class0")
    assert len(index.add(folder).conflicts) == 1
    match = everything(index)[folder / "class0/new.jpg"]
    assert (match.id, match.label) == (id, "taught")
    assert len(index) == 10


def test_a_corrected_image_is_pruned_only_by_overwriting(index, folder):
    relabel(index, folder / "class0/0.jpg", "corrected")
    (folder / "class0/0.jpg").unlink()
    assert "a person corrected it" in index.add(folder, prune=True).conflicts[0]
    assert index.add(folder, prune=True, overwrite=True).removed == 1


def test_adding_a_removed_image_by_itself_brings_it_back(index, folder):
    file = folder / "class0/0.jpg"
    id = everything(index)[file].id
    index.remove(file)
    with pytest.raises(kr.KSPDError, match="No image has the id"):
        index.relabel(id, "other")
    assert index.add_image(io.BytesIO(file.read_bytes())) == id
    assert labels(index)[file] == "class0"


def test_a_copy_keeps_the_corrections(index, folder, new_place):
    relabel(index, folder / "class0/0.jpg", "corrected")
    index.remove(label="class1")
    index.rename("class2", "renamed")
    copy = index.copy(new_place(), preset="exact")
    copy.add(folder)
    assert labels(copy) == labels(index)


def test_a_former_label_stands_for_the_present_one(index, folder):
    assert index.rename("class0", "first") == 3
    index.rename("first", "class1")
    write_picture(folder / "class0/new.jpg", 0, 77)
    changes = index.add(folder)
    assert (changes.added, changes.updated, changes.kept) == (1, 0, 0)
    assert sorted(labels(index).values()) == ["class1"] * 7 + ["class2"] * 3
    assert index.evaluate(folder)["unknown"] == 0
    with pytest.raises(kr.KSPDError, match="Unknown label 'class0'"):
        index.rename("class0", "other")


def test_labels_that_look_alike_are_one_class_and_control_characters_are_refused(index):
    for seed, label in enumerate(["Pink Lady", "Pink\u00a0Lady", "\ufeffPink Lady\u200b"]):
        id = index.add_image(picture(5, seed), label)
    for label in ("Kaiser\0", "\x1b[2JKaiser"):
        with pytest.raises(kr.KSPDError, match="control character"):
            index.relabel(id, label)
    assert index.remove(label="Pink\u202fLady") == 3


def test_the_command_lists_conflicts_and_says_what_it_kept(index, place, folder, kspd):
    relabel(index, folder / "class0/0.jpg", "corrected")
    (folder / "class0/0.jpg").rename(folder / "class1/refiled.jpg")
    _, _, said = kspd("index", "add", place, folder)
    assert f"Conflict: {Path(folder, 'class1/refiled.jpg')} now has the label 'class1'" in said
    assert "removal for 1 of DATA's images. With --overwrite" in said
    kspd("index", "add", place, folder, "--overwrite")
    assert labels(index)[folder / "class1/refiled.jpg"] == "class1"
