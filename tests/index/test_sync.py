"""What `add` makes of DATA that has changed, has moved, or is out of reach."""

import os
import shutil
import unicodedata

import pytest

import kspd_retrieval as kr
from kspd_retrieval._workflows.embed import embed
from tests.index.vectors import everything
from tests.photographs import picture, write_picture


@pytest.fixture
def index(shop):
    return kr.Index.open(shop / "index")


@pytest.fixture
def folder(shop):
    return shop / "photos"


def counts(changes):
    return {name: count for name in ("added", "updated", "removed") if (count := getattr(changes, name))}


def ids(index):
    return {path: match.id for path, match in everything(index).items()}


def test_adding_again_embeds_only_what_is_new_or_changed(index, folder, embedded):
    before = ids(index)
    write_picture(folder / "class0/0.jpg", 2, 77)
    write_picture(folder / "class3/new.jpg", 3)
    (folder / "class3/damaged.jpg").write_text("no image")
    os.utime(folder / "class1/1.jpg", (0, 0))
    (folder / "class2/2.jpg").unlink()
    changes = index.add(folder, prune=True)
    assert sorted(embedded) == ["0.jpg", "damaged.jpg", "new.jpg"]
    assert counts(changes) == {"added": 1, "updated": 1, "removed": 1}
    assert "damaged.jpg" in changes.skipped[0]
    del before[folder / "class2/2.jpg"]
    assert before.items() < ids(index).items()
    assert index.query(folder / "class3/new.jpg", 1).label == "class3"


def test_a_dry_run_lists_the_changes_and_makes_none(index, shop, folder, embedded, kspd):
    before = (shop / "index/catalogue.sqlite").read_bytes()
    write_picture(folder / "class0/0.jpg", 2, 77)
    write_picture(folder / "class3/new.jpg", 3)
    (folder / "class2/2.jpg").unlink()
    _, out, err = kspd("index", "add", shop / "index", folder, "--prune", "--dry-run")
    expected = [f"update {folder}/class0/0.jpg", f"add {folder}/class3/new.jpg", f"remove {folder}/class2/2.jpg"]
    assert out.splitlines() == expected
    assert "Would add 1, update 1, remove 1" in err
    assert embedded == []
    assert (shop / "index/catalogue.sqlite").read_bytes() == before


def test_a_table_gives_ids_labels_and_columns_without_embedding(index, shop, folder, embedded):
    (shop / "stock.csv").write_text('id;path;label;price\n007;photos\\class0\\0.jpg;it\'s "1.10";9,50\n')
    assert counts(index.add(shop / "stock.csv", prune=True)) == {"updated": 1}
    match = everything(index)[folder / "class0/0.jpg"]
    assert (match.id, match.label, match.meta) == ("007", 'it\'s "1.10"', {"price": "9,50"})
    assert embedded == []
    assert len(index) == 9


def test_an_id_of_other_data_is_refused_until_its_image_is_removed(index, shop, folder):
    (shop / "first.csv").write_text("id,path\n007,photos/class0/0.jpg\n")
    (shop / "second.csv").write_text("id,path\n007,photos/class1/0.jpg\n")
    index.add(shop / "first.csv")
    with pytest.raises(kr.KSPDError, match="already names"):
        index.add(shop / "second.csv")
    index.remove(id="007")
    index.add(shop / "second.csv")
    index.add(folder)
    assert ids(index)[folder / "class1/0.jpg"] == "007"
    assert folder / "class0/0.jpg" not in ids(index)


def test_two_images_can_swap_their_ids(index, shop, folder):
    for first, second in ("ab", "ba"):
        (shop / "stock.csv").write_text(f"id,path\n{first},photos/class0/0.jpg\n{second},photos/class1/0.jpg\n")
        index.add(shop / "stock.csv")
    assert index.query(folder / "class0/0.jpg").matches[0].id == "b"
    assert index.query(folder / "class1/0.jpg").matches[0].id == "a"
    assert len(index) == 9


def test_only_an_empty_cell_takes_a_label_away(index, shop, folder):
    for text, label in (("path\nphotos/class0/0.jpg", "class0"), ("path,label\nphotos/class0/0.jpg,", None)):
        (shop / "stock.csv").write_text(text)
        index.add(shop / "stock.csv")
        assert everything(index)[folder / "class0/0.jpg"].label == label


def test_remove_takes_files_folders_ids_and_labels_or_removes_nothing(index, folder):
    id = ids(index)[folder / "class0/0.jpg"]
    with pytest.raises(kr.KSPDError, match="give an id as --id"):
        index.remove(id)
    with pytest.raises(kr.KSPDError, match="nothing was removed"):
        index.remove(folder / "class0", label="clas")
    assert index.remove(folder / "class1", folder / "class0/1.jpg", id=id, label="class2") == 8
    assert list(ids(index)) == [folder / "class0/2.jpg"]


def test_photographs_that_were_moved_keep_their_ids_without_embedding(index, shop, folder, embedded):
    id = ids(index)[folder / "class0/0.jpg"]
    moved = folder.rename(shop / "archive")
    (moved / "class0/0.jpg").rename(moved / "class1/misfiled.jpg")
    assert counts(index.add(moved)) == {"updated": 9}
    assert embedded == []
    assert set(everything(index)) == set(moved.glob("*/*"))
    match = everything(index)[moved / "class1/misfiled.jpg"]
    assert (match.id, match.label) == (id, "class1")


def test_a_copy_of_a_file_is_a_new_image(index, folder):
    shutil.copy(folder / "class1/1.jpg", folder / "class1/copy.jpg")
    assert counts(index.add(folder)) == {"added": 1}


@pytest.mark.parametrize("data", ["photos", "stock.csv"])
def test_another_spelling_of_a_path_is_the_same_image(data, index, shop, tmp_path, embedded):
    rows = [f"{n},photos/class{n}/0.jpg" for n in range(3)]
    (shop / "stock.csv").write_text("\n".join(["id,path", *rows]))
    index.add(shop / data)
    index.remove(shop / "photos/class0/0.jpg")
    (link := tmp_path / "link").symlink_to(shop)
    for spelling in (link, shop):
        assert counts(index.add(spelling / data, prune=True)) == {}
    assert embedded == []
    assert index.remove(link / "photos/class1/0.jpg") == 1


def test_an_accent_matches_however_it_is_spelled(index, shop):
    write_picture(shop / unicodedata.normalize("NFD", "café/é.jpg"), 4)
    (shop / "table.csv").write_text("path,label\ncafé/é.jpg,new\n", encoding="utf-8")
    assert index.add(shop / "table.csv").added == 1
    assert index.remove(shop / "café/é.jpg") == 1


def test_paths_that_end_alike_get_different_ids(write, model_folder, tmp_path):
    def alike(numbers):
        return write(tmp_path / "v.npz", numbers, paths=[f"/shop/{n}/images/large/front.jpg" for n in numbers])

    index = kr.Index.build(tmp_path / "index", alike(range(100)), model_folder)
    index.add(alike(range(100, 200)))
    assert len(set(ids(index).values())) == 200


def test_an_index_moved_with_its_photographs_finds_them(shop, embedded):
    moved = shop.rename(shop.with_name("moved"))
    index = kr.Index.open(moved / "index")
    assert set(everything(index)) == set(moved.glob("photos/*/*"))
    assert counts(index.add(moved / "photos", prune=True)) == {}
    assert embedded == []


def test_photographs_can_follow_their_index_after_a_write(index, shop, folder, tmp_path):
    index.add_image(picture(5, 0), "taught")
    (new := tmp_path / "new").mkdir()
    (shop / "index/added-images").rename(tmp_path / "late")
    moved = kr.Index.open((shop / "index").rename(new / "index"))
    moved.relabel(ids(moved)[folder / "class0/0.jpg"], "corrected")
    moved.remove(folder / "class1/0.jpg")

    folder.rename(new / "photos")
    (tmp_path / "late").rename(new / "index/added-images")
    assert moved.info()["missing"] == 0
    assert all(path.is_relative_to(new) for path in everything(moved))
    assert counts(moved.add(new / "photos", prune=True)) == {}


def test_an_index_built_from_vectors_embeds_only_what_changed_since(shop, folder, run, embedded):
    embed(run, folder, shop / "all.npz", None, "cpu")
    write_picture(folder / "class0/1.jpg", 2, 77)
    index = kr.Index.build(shop / "second", shop / "all.npz", run)
    embedded.clear()
    assert counts(index.add(folder)) == {"updated": 1}
    assert embedded == ["1.jpg"]
    assert counts(index.add(folder.rename(shop / "archive"))) == {"updated": 9}


def test_pruning_drops_what_has_gone_and_not_what_was_passed_over(index, folder):
    write_picture(folder / "test/class0/new.jpg", 0, 77)  # Now the folder has a split, and the rest is in none.
    (folder / "class1/0.jpg").unlink()
    assert counts(index.add(folder, prune=True, split="test")) == {"added": 1, "removed": 1}
    assert counts(index.add(folder, prune=True)) == {}


def test_pruning_drops_a_deleted_class_and_a_deleted_row(index, shop, folder):
    shutil.rmtree(folder / "class0")
    assert index.add(folder, prune=True).removed == 3
    for rows in (["photos/class1/0.jpg", "photos/class1/1.jpg"], ["photos/class1/0.jpg"]):
        (shop / "stock.csv").write_text("\n".join(["path", *rows]))
        changes = index.add(shop / "stock.csv", prune=True)
    assert changes.removed == 1


def link_leads_nowhere(folder):
    shutil.rmtree(folder / "class0")
    (folder / "class0").symlink_to(folder / "../disk/class0")


def mount_point_is_empty(folder):
    shutil.rmtree(folder / "class0")
    (folder / "class0").mkdir()


def most_folders_have_gone(folder):
    shutil.rmtree(folder / "class0")
    shutil.rmtree(folder / "class1")


@pytest.mark.parametrize("unmount", [link_leads_nowhere, mount_point_is_empty, most_folders_have_gone])
def test_pruning_keeps_what_may_be_on_a_disk_that_is_not_mounted(unmount, index, folder, caplog):
    unmount(folder)
    (folder / "class2/0.jpg").unlink()
    assert index.add(folder, prune=True).removed == 1
    assert len(index) == 8
    assert "not mounted" in caplog.text
