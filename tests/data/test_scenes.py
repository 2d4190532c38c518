"""Finding scenes, and holding them out."""

import json
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from kspd_retrieval._data import (
    Data,
    Sample,
    Splits,
    deal_folds,
    find_scenes,
    hold_out,
    read_data,
    share_scenes,
    stated_scenes,
)
from tests.photographs import shot, write_bursts, write_classes


def groups(samples, scenes):
    """The scenes of more than one image, as sets of file names."""
    members = defaultdict(set)
    for sample, number in zip(samples, scenes.numbers, strict=True):
        members[number].add(sample.path.name)
    return sorted((names for names in members.values() if len(names) > 1), key=sorted)


def write_table(folder, header, rows):
    for number, row in enumerate(rows):
        shot(0, number, 0).save(folder / row.partition(",")[0])
    (folder / "table.csv").write_text("\n".join([header, *rows]))
    return folder / "table.csv"


def write_dated(path, place, taken, camera="phone"):
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = camera
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
    path.parent.mkdir(exist_ok=True)
    shot(0, place, 0).save(path, exif=exif.tobytes())


@pytest.mark.parametrize("column", ["scene", "Sequence", "encounter_id", "sighting"])
def test_a_column_names_the_scenes_across_classes(column, tmp_path):
    rows = ["a.png,cat,1", "b.png,dog,1", "c.png,cat,2", "d.png,cat,", "e.png,cat,NA", "f.png,dog,NA"]
    samples = read_data(write_table(tmp_path, f"path,label,{column}", rows)).samples
    assert groups(samples, stated_scenes(samples)) == [{"a.png", "b.png"}]


def test_the_scene_s_column_can_be_chosen_or_turned_off(tmp_path):
    table = write_table(tmp_path, "path,label,scene,visit", ["a.png,cat,1,x", "b.png,cat,1,y", "c.png,cat,2,y"])
    chosen, off = (read_data(Data(table, {"scene": name})).samples for name in ("visit", ""))
    assert groups(chosen, stated_scenes(chosen)) == [{"b.png", "c.png"}]
    assert groups(off, stated_scenes(off)) == []


def test_a_lone_column_named_scene_is_the_label(tmp_path):
    table = write_table(tmp_path, "file,scene", [f"{n}.png,{'beach' if n % 2 else 'forest'}" for n in range(6)])
    assert read_data(table).classes == ["beach", "forest"]


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
def test_a_pause_another_camera_or_another_class_begins_a_new_scene(suffix, tmp_path):
    shots = {
        "cat/a": ("2024:05:01 23:50:00", "phone"),
        "cat/b": ("2024:05:02 00:10:00", "phone"),
        "cat/c": ("2024:05:02 00:35:00", "phone"),
        "cat/later": ("2024:05:02 01:10:00", "phone"),
        "cat/trap": ("2024:05:02 00:10:00", "trap"),
        "cat/unset": ("0000:00:00 00:00:00", "phone"),
        "cat/unset too": ("0000:00:00 00:00:00", "phone"),
        "dog/d": ("2024:05:02 00:10:00", "phone"),
    }
    for place, (name, (taken, camera)) in enumerate(shots.items()):
        write_dated(tmp_path / f"{name}{suffix}", place, taken, camera)
    samples = read_data(tmp_path).samples
    assert groups(samples, find_scenes(samples)) == [{f"{name}{suffix}" for name in "abc"}]


def test_copies_smaller_copies_and_boxes_stay_with_their_photograph(tmp_path):
    for number in range(8):
        (tmp_path / f"class{number % 2}").mkdir(exist_ok=True)
        noise = np.random.default_rng(number).integers(0, 256, (12, 12, 3), np.uint8)
        Image.fromarray(noise).resize((192, 192)).save(tmp_path / f"class{number % 2}/{number}.png")
    shutil.copy(tmp_path / "class0/0.png", tmp_path / "class1/copy.png")
    Image.open(tmp_path / "class0/2.png").resize((100, 100)).save(tmp_path / "class0/small.jpg")
    samples = read_data(tmp_path).samples
    assert groups(samples, find_scenes(samples)) == [{"0.png", "copy.png"}, {"2.png", "small.jpg"}]

    rows = ["class0/4.png,a,0,0,90,90", "class0/4.png,b,90,90,190,190", "class0/6.png,a,0,0,90,90"]
    (tmp_path / "boxes.csv").write_text("\n".join(["path,label,xmin,ymin,xmax,ymax", *rows]))
    first, second, other = stated_scenes(read_data(tmp_path / "boxes.csv").samples).numbers
    assert first == second != other


def test_a_burst_is_never_split_and_each_class_keeps_several_scenes(tmp_path):
    samples = read_data(write_bursts(tmp_path, classes=6)).samples
    scenes = find_scenes(samples)
    of_place, of_class = defaultdict(set), defaultdict(set)
    for sample, number in zip(samples, scenes.numbers, strict=True):
        of_place[sample.path.name.partition("-")[0]].add(number)
        of_class[sample.label].add(number)
    assert {len(numbers) for numbers in of_place.values()} == {1}
    assert min(map(len, of_class.values())) >= 2
    assert scenes.one_place == 0


def test_a_set_without_bursts_is_left_as_it_is(tmp_path):
    samples = read_data(write_bursts(tmp_path, classes=6, places=12, shots=1)).samples
    assert "looks" not in find_scenes(samples).joined_by


def test_classes_that_each_have_one_background_are_counted(tmp_path):
    assert find_scenes(read_data(write_classes(tmp_path, 4, 8)).samples).one_place == 4


def test_more_shots_of_the_same_bursts_are_told_from_new_places(tmp_path):
    old = read_data(write_bursts(tmp_path / "old", classes=6)).samples
    same = read_data(write_bursts(tmp_path / "same", classes=6, seed=1)).samples
    new = read_data(write_bursts(tmp_path / "new", classes=6, first_place=100)).samples
    assert share_scenes(same, old).mean() > 0.6
    assert not share_scenes(new, old).any()


def test_kspd_data_says_what_the_table_states_and_finds_a_split_scene(kspd, tmp_path):
    rows = ["a.png,cat,train,1", "b.png,cat,test,1", "c.png,dog,train,2", "d.png,dog,test,3"]
    table = write_table(tmp_path, "path,label,split,scene", rows)
    facts = json.loads(kspd("data", table, "--json")[1])
    assert facts["scenes"] == {"count": 3, "joined_by": {"column": 2}}
    assert "1 test images are from scenes that train has too" in kspd("data", table)[1]


IMAGES = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), min_size=1, max_size=60)


@settings(deadline=None, derandomize=True)
@given(IMAGES, st.floats(0.05, 0.9), st.integers(0, 9))
def test_validation_takes_whole_scenes_and_leaves_each_class_two_images(images, fraction, seed):
    samples = [Sample(Path(f"{i}.jpg"), str(label), scene=str(scene)) for i, (label, scene) in enumerate(images)]
    splits = hold_out(Splits(samples, [], []), "seen", fraction, seed)
    assert {sample.scene for sample in splits.train}.isdisjoint(sample.scene for sample in splits.val)
    left = Counter(sample.label for sample in splits.train)
    assert all(left[sample.label] >= 2 for sample in splits.val)


def test_a_few_large_scenes_always_give_some_validation():
    samples = [Sample(Path(f"{i}.jpg"), str(i % 2), scene=str(i % 3)) for i in range(30)]
    assert {len(hold_out(Splits(samples, [], []), "seen", 0.1, seed).val) for seed in range(10)} == {10}


@settings(deadline=None, derandomize=True)
@given(IMAGES)
def test_a_scene_lies_in_one_fold(images):
    classes, scenes = np.array(images).T
    folds = deal_folds(classes, scenes, 5)
    assert all(len(set(folds[scenes == scene])) == 1 for scene in scenes)


def test_each_class_is_spread_over_the_folds_unless_it_is_one_scene():
    classes, scenes = np.repeat(range(4), 10), np.concatenate([np.arange(30) // 2, [99] * 10])
    folds = deal_folds(classes, scenes, 5).reshape(4, 10)
    assert [sorted(row) for row in folds.tolist()] == [[0, 0, 1, 1, 2, 2, 3, 3, 4, 4]] * 3 + [[-1] * 10]


def test_a_class_of_one_image_beside_classes_with_bursts_is_a_scene_of_its_own(tmp_path):
    write_bursts(tmp_path, classes=3)
    (tmp_path / "lone").mkdir()
    Image.new("RGB", (64, 64), "magenta").save(tmp_path / "lone/0.png")
    samples = read_data(tmp_path).samples
    numbers = find_scenes(samples).numbers
    (lone,) = (number for sample, number in zip(samples, numbers, strict=True) if sample.label == "lone")
    assert (numbers == lone).sum() == 1
