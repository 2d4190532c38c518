import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.datasets import FGVCAircraft, ImageFolder, StanfordCars

import kspd_retrieval as kr
from kspd_retrieval._data import balanced_batches, classes_of, hold_out, read_data, split_by_protocol
from kspd_retrieval._data.sources import summary
from tests import layouts
from tests.photographs import write_classes, write_picture


@pytest.mark.parametrize(
    "layout",
    [layouts.cub, layouts.cars, layouts.cars_in_one_folder, layouts.aircraft, layouts.indoor, layouts.products],
)
def test_each_layout_has_both_protocols(layout, tmp_path):
    dataset = read_data(layout(tmp_path))
    assert all(sample.path.is_file() for sample in dataset.samples)
    seen, unseen = (split_by_protocol(dataset, protocol) for protocol in ("seen", "unseen"))
    assert [len(part) for part in (seen.train, seen.test, unseen.train, unseen.test)] == [8] * 4
    assert classes_of(unseen.train) == sorted(dataset.classes[:2])
    assert classes_of(unseen.test) == sorted(dataset.classes[2:])


@pytest.mark.parametrize("split", ["train", "test"])
def test_cars_and_aircraft_agree_with_torchvision(split, tmp_path):
    ours = read_data(layouts.cars(tmp_path / "stanford_cars"), split)
    theirs = StanfordCars(tmp_path, split)
    assert [(str(s.path), s.label) for s in ours.samples] == [(path, theirs.classes[c]) for path, c in theirs._samples]
    ours = read_data(layouts.aircraft(tmp_path / "fgvc-aircraft-2013b"), split)
    theirs = FGVCAircraft(tmp_path, "trainval" if split == "train" else split)
    assert [str(sample.path) for sample in ours.samples] == theirs._image_files
    assert [sample.label for sample in ours.samples] == [theirs.classes[c] for c in theirs._labels]


def test_a_folder_passes_over_clutter_and_follows_links(tmp_path):
    root = tmp_path / "my photos"
    wanted = ["mésange/a b.JPG", "mésange/2024/june/c.png", "車/d.webp"]
    for name in [*wanted, "車/._d.jpg", "__MACOSX/車/d.jpg", "車/.ipynb_checkpoints/d.jpg"]:
        write_picture(root / name, 0)
    for name in ("車/Thumbs.db", "車/notes.txt", "車/boxes.mat"):
        (root / name).write_text("not an image")
    (root / "linked").symlink_to(write_picture(tmp_path / "elsewhere/e.jpg", 0).parent)
    (root / "車/loop").symlink_to(root)
    found = {sample.path.relative_to(root).as_posix(): sample.label for sample in read_data(root).samples}
    assert found == {name: name.split("/")[0] for name in [*wanted, "linked/e.jpg"]}


CLEAN = "path,label,split,id,price\na/1.jpg,007,train,x1,1.10\nb/2.jpg,NA,test,x2,\nb/3.jpg,,test,x3,2\n"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", ").replace("/", "\\"),
        CLEAN.replace("path,label,split,id", '"Path",LABEL,Split,ID'),
        "Stock, spring\n\n" + CLEAN.replace("\nb/2", "\n,,,,\n\nb/2"),
        CLEAN.replace("\n", "\r"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert [(s.path, s.label, s.split, s.id, s.meta) for s in read_data(tmp_path / "t.csv").samples] == [
        (tmp_path / "a/1.jpg", "007", "train", "x1", {"price": "1.10"}),
        (tmp_path / "b/2.jpg", "NA", "test", "x2", {"price": ""}),
        (tmp_path / "b/3.jpg", None, "test", "x3", {"price": "2"}),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("path,label\na.jpg,é\n".encode("cp1252"), "UTF-8"),
        (b"a,cat\n", "no header"),
        (b'path,label\na.jpg,"cat\nb.jpg,dog\nc.jpg,5"\n', "line 4 ends a cell that holds whole rows"),
        (b"path,label\na.jpg,cat,black\n", "line 2 has more cells"),
        (b"path,label,\na.jpg,Ford, Focus\n", "line 2 has more cells"),
        (b"path,label\na.jpg,cat\n\0\0\0\n", "line 3: The path contains null bytes"),
        (b'path,label\na.jpg,"cat\nb.jpg,dog\n', "quotation mark"),
        (b"path,id\na.jpg,1\nb.jpg,1\n", "repeats the id"),
        (b"path,label\na.jpg,cat\na.jpg,dog\n", "again"),
        (b"path,split\na.jpg,dev\n", "train, val or test"),
        (b"path,label\n" + b"\n" * 21_000_000, "20,000,000 rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_table_says_why(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(kr.KSPDError, match=message):
        read_data(tmp_path / "t.csv")


@pytest.mark.parametrize(
    "text",
    [
        'path,label,id,"price\n(EUR)"\na.jpg,cat,1,5\nb.jpg,dog,2,6\n',
        "Columns: id, path, label\npath,label,id\na.jpg,cat,1\nb.jpg,dog,2\n",
        "\ufeffpath,label,id\na.jpg,cat,1\n\ufeffpath,label,id\nb.jpg,dog,2\n",
        "Photographs such as a.jpg, by kind\npath,label,id\na.jpg,cat,1\nb.jpg,dog,2\n",
        ",path,label,id\n0,a.jpg,cat,1\n1,b.jpg,dog,2\n",
    ],
    ids=[
        "a header of two lines",
        "a title that names columns",
        "joined files",
        "a title with a file",
        "pandas' row numbers",
    ],
)
def test_the_header_is_found(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    found = [(s.path.name, s.label, s.id) for s in read_data(tmp_path / "t.csv").samples]
    assert found == [("a.jpg", "cat", "1"), ("b.jpg", "dog", "2")]


def test_a_path_goes_up_from_where_a_linked_table_really_lies(tmp_path):
    (tmp_path / "shop/tables").mkdir(parents=True)
    (tmp_path / "shop/tables/t.csv").write_text("path\n../a.jpg\n")
    (tmp_path / "link").symlink_to(tmp_path / "shop/tables")
    assert read_data(tmp_path / "link/t.csv").samples[0].path == tmp_path / "shop/a.jpg"


def test_a_folder_is_read_by_a_user_without_a_home(photos, monkeypatch):
    monkeypatch.setenv("KSPD_CACHE", "~nobody-of-this-name/cache")
    assert summary(read_data(photos / "train")).endswith("as a folder of classes: 24 images, 4 classes.")


def test_a_dataset_in_python_is_summed_up_without_a_path(photos):
    assert summary(read_data(ImageFolder(photos / "train"))) == "Read the dataset: 24 images, 4 classes."


def test_validation_takes_images_when_seen_and_whole_classes_when_unseen(tmp_path):
    dataset = read_data(write_classes(tmp_path, 8, 5))
    seen = hold_out(split_by_protocol(dataset, "seen"), "seen", 0.2, 0)
    assert (len(seen.val), classes_of(seen.val)) == (8, classes_of(seen.train))
    assert seen != hold_out(split_by_protocol(dataset, "seen"), "seen", 0.2, 1)
    unseen = hold_out(split_by_protocol(dataset, "unseen"), "unseen", 0.2, 0)
    assert sorted(classes_of(unseen.train) + classes_of(unseen.val)) == dataset.classes[:4]


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=80), st.integers(2, 16), st.integers(1, 4))
def test_an_epoch_holds_every_image_in_a_fixed_number_of_steps(targets, batch_size, per_class):
    first, second = (balanced_batches(np.array(targets), batch_size, per_class, [seed]) for seed in (0, 1))
    assert set(first.ravel()) == set(range(len(targets)))
    assert first.shape == second.shape


def test_a_batch_holds_groups_of_one_class():
    targets = np.arange(120) % 10
    groups = targets[balanced_batches(targets, 16, 4, [0])].reshape(-1, 4)
    assert (groups == groups[:, :1]).all()
