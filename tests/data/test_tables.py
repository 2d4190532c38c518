"""Tables as the field's tools write them. Each lists the same images, and must give the same samples and metrics."""

import json

import openpyxl
import pytest

import kspd_retrieval as kr
from kspd_retrieval._data import read_data
from tests.photographs import lookalike

IMAGES = [(f"a{n:02}", f"kind{n % 3}") for n in range(12)]


def lines(header, form):
    return "\n".join([*filter(None, [header]), *(form.format(id=id, label=label) for id, label in IMAGES)])


def one_hot(header, form):
    rows = (form.format(id=id) + "".join(f", {int(label == f'kind{n}')}" for n in range(3)) for id, label in IMAGES)
    return "\n".join([header, *rows])


TABLES = {
    "metadata.csv": lines("file_name,label", "images/{id}.png,{label}"),
    "metadata.jsonl": "\n".join(json.dumps({"file_name": f"images/{id}.png", "label": c}) for id, c in IMAGES),
    "labels.csv": lines("id,breed", "{id},{label}"),
    "whales.csv": lines("Image,Id", "{id}.png,{label}"),
    "bare.csv": lines("path,label", "{id},{label}"),
    "spreadsheet.csv": lines("Price;Class Name;File Path", "3;{label};images\\{id}.png"),
    "unusual.csv": lines("image_id,shot,kind_of_thing", "{id},images/{id}.png,{label}").replace(
        "kind_of_thing", "target"
    ),
    "_classes.csv": one_hot("filename, kind0, kind1, kind2", "{id}.png"),
    "train.txt": lines("", "images/{id}.png {label}"),
    "reversed.tsv": lines("", "{label}\timages/{id}.png"),
    "lists/aligned.txt": "12\n" + lines("image_name item_id", "images/{id}.png     {label}"),
}


@pytest.fixture
def root(tmp_path):
    for n, (id, label) in enumerate(IMAGES):
        for file in (tmp_path / f"set/images/{id}.png", tmp_path / f"folder/{label}/{id}.png"):
            file.parent.mkdir(parents=True, exist_ok=True)
            lookalike(n % 3, n).save(file)
    (tmp_path / "set/lists").mkdir()
    return tmp_path / "set"


def found(data):
    return [(sample.path.stem, sample.label) for sample in read_data(data).samples if sample.path.is_file()]


@pytest.mark.parametrize("name", TABLES)
def test_each_kind_of_table_gives_the_folder_s_samples_and_metrics(name, root, model_folder):
    (root / name).write_text(TABLES[name])
    assert found(root / name) == IMAGES
    expected = kr.evaluate(model_folder, root.parent / "folder")
    assert 0 < expected["map@r"] < 1
    assert kr.evaluate(model_folder, root / name) == pytest.approx(expected)
    if "/" not in name:
        assert found(root) == IMAGES


@pytest.mark.parametrize(
    ("text", "question", "columns"),
    [
        (
            lines("file,species,breed", "{id}.png,{id},{label}"),
            "label=species or --column label=breed",
            {"label": "Breed"},
        ),
        (lines("", "{id}.png 7 {label}"), "label=2 or --column label=3", {"label": "3"}),
        (
            lines("front,rear,id", "x.png,{id}.png,{label}"),
            "path=front or --column path=rear",
            {"path": "rear", "label": "id"},
        ),
        (lines("foto,art", "{id},{label}"), "--column path=NAME", {"path": "foto"}),
    ],
    ids=["two labels", "no header", "two paths", "unknown names"],
)
def test_two_readings_are_named_and_the_user_chooses(text, question, columns, root, kspd):
    (root / "t.csv").write_text(text)
    with pytest.raises(kr.KSPDError, match=question):
        read_data(root / "t.csv")
    assert found(kr.Data(root / "t.csv", columns)) == IMAGES
    flags = [word for role, name in columns.items() for word in ("--column", f"{role}={name}")]
    assert json.loads(kspd("data", root, "--json", *flags)[1])["classes"] == {"kind0": 4, "kind1": 4, "kind2": 4}


def test_a_name_in_two_folders_follows_the_table_s_name_or_is_asked_about(root):
    for split in ("train_images", "test_images"):
        (root / split).mkdir()
        lookalike(0, 0).save(root / split / "1.png")
    for name in ("train.csv", "all.csv"):
        (root / name).write_text("id,label\n1,a")
    assert read_data(root / "train.csv").samples[0].path == root / "train_images/1.png"
    with pytest.raises(kr.KSPDError, match=r"could be test_images.1\.png or train_images.1\.png"):
        read_data(root / "all.csv")


def test_a_row_with_two_classes_is_refused(root):
    (root / "t.csv").write_text("filename,a,b\na00.png,1,0\na01.png,1,1")
    with pytest.raises(kr.KSPDError, match="line 3 marks several classes"):
        read_data(root / "t.csv")


def test_plain_columns_beside_path_stay_plain(root):
    (root / "t.csv").write_text("path,category,new,sale\nimages/a00.png,shoes,1,1")
    (sample,) = read_data(root / "t.csv").samples
    assert (sample.label, sample.meta) == (None, {"category": "shoes", "new": "1", "sale": "1"})


def test_a_table_in_a_folder_loses_no_image_and_overrules_no_real_classes(root, caplog):
    (root / "labels.csv").write_text("id,breed\na00,x\na01,y")
    (root / "sample_submission.csv").write_text("id,breed\na02,x")
    assert [label for _, label in found(root)] == ["x", "y", *[None] * 10]
    (root.parent / "folder/labels.csv").write_text("id,breed\na00,x\na01,y")
    assert sorted(found(root.parent / "folder")) == IMAGES
    assert "To use labels.csv, give it as DATA" in caplog.text


def test_each_split_may_have_a_table_of_its_own(tmp_path):
    for split in ("train", "valid"):
        (tmp_path / split).mkdir()
        for n in range(2):
            lookalike(n, 0).save(tmp_path / split / f"{n}.png")
        (tmp_path / split / "_classes.csv").write_text("filename, a b, c\n0.png, 1, 0\n1.png, 0, 1")
    samples = read_data(tmp_path).samples
    assert [(s.split, s.label) for s in samples] == [("train", "a b"), ("train", "c"), ("val", "a b"), ("val", "c")]


@pytest.mark.parametrize(
    ("tables", "parts"),
    [
        ({"labels_train.csv": "a00,x", "test-labels.csv": "a01,y"}, ["train", "test"]),
        ({"query.csv": "a00,x", "gallery.csv": "a01,y"}, ["query", "gallery"]),
        ({"all.csv": "a00,x\na01,y", "trainLabels.csv": "a00,x", "test.csv": "a01,y"}, ["train", "test"]),
        ({"train.csv": "a00,x\na01,y", "test.csv": "a01,y"}, []),
        ({"test_query.csv": "a00,x", "test_gallery.csv": "a01,y"}, ["query", "gallery"]),
    ],
    ids=["splits", "roles", "a table of all", "an image in two splits", "a word in every name"],
)
def test_several_tables_in_a_folder_keep_their_splits(tables, parts, root):
    for name, rows in tables.items():
        (root / name).write_text(f"id,label\n{rows}")
    labelled = sorted((s for s in read_data(root).samples if s.label in ("x", "y")), key=lambda sample: sample.path)
    assert [sample.role or sample.split for sample in labelled] == parts


def test_two_tables_of_the_same_photographs_are_not_joined(root, caplog):
    (root / "df.csv").write_text("path,label\nimages/a00.png,x")
    (root / "df_with_bboxes.csv").write_text("path,label,x_1,x_2,y_1,y_2\nimages/a00.png,x,0,60,0,60")
    assert len(read_data(root).samples) == len(IMAGES)
    assert "differ on a00.png. Give one of them" in caplog.text


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        (lines("file_name,text", "{id}.png,a photograph of {id}"), set()),
        ("filename,cat,target\na00.png,1,0\na01.png,0,1", {"cat", "target"}),
        ("path,in_stock,sold_out\nimages/a00.png,1,0\nimages/a01.png,0,1", set()),
        ('path,label,note\nimages/a00.png,x,"see also\nb.jpg, c.jpg"', {"x"}),
        ("images/a00.png,road\nimages/a01.png,path", {"road", "path"}),
        ("name,label,is_valid\nimages/a00.png,x,False", {"x"}),
        ('"path" "label"\n"images/a00.png" "x y"', {"x y"}),
    ],
    ids=["captions", "a class called target", "flags", "a note of two lines", "a class called path", "fastai", "R"],
)
def test_only_labels_are_taken_for_labels(text, labels, root):
    (root / "t.csv").write_text(text)
    assert set(read_data(root / "t.csv").classes) == labels


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.jsonl", json.dumps({"path": "images/a00.png", "note": "x" * 200_000}), "over 131,072 characters"),
        ("t.jsonl", '{"path": "images/a00.png", "note": ' + "[" * 100_000 + "]" * 100_000 + "}", "nested too deeply"),
        ("t.jsonl", " " * 2**25, "a line of over"),
        ("t.csv", "path,label\nimages/a00.png,\x1b[2JKaiser", r"line 2: The label '\\x1b\[2JKaiser' contains"),
        ("t.csv", "path,id\nimages/a00.png,7\0", "line 2: The id"),
    ],
    ids=["a long value", "deep nesting", "an endless line", "an escape in a label", "a zero in an id"],
)
def test_a_cell_that_no_person_typed_is_refused(name, text, message, root):
    (root / name).write_text(text)
    with pytest.raises(kr.KSPDError, match=message):
        read_data(root / name)


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


def test_a_workbook_is_read_as_it_is_shown(root):
    rows = [["Our stock"], [], [None, "Path", "Label", "price"], [None, "images/a00.png", 4012347000016, 2.5]]
    rows.append([None, "images/a01.png", "007", None])
    samples = read_data(workbook(root / "t.xlsx", notes=[["One image a row"]], stock=rows)).samples
    assert [(each.label, each.meta["price"]) for each in samples] == [("4012347000016", "2.5"), ("007", "")]


def test_a_merged_cell_labels_all_its_rows(root):
    book = openpyxl.Workbook()
    for row in (["path", "label"], ["images/a00.png", "wren"], ["images/a01.png"]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(root / "t.xlsx")
    assert found(root / "t.xlsx") == [("a00", "wren"), ("a01", "wren")]


def test_a_workbook_that_cannot_be_read_says_why(root):
    rows = [["path", "label"], ["images/a00.png", 10**17]]
    (root / "old.xlsx").write_text("path,label")
    far = openpyxl.Workbook()
    far.active["XFD1000000"] = "stray"
    far.save(root / "far.xlsx")
    causes = {"rounded a long number": workbook(root / "long.xlsx", one=rows), "no .xlsx": root / "old.xlsx"}
    causes |= {"both the sheets": workbook(root / "two.xlsx", one=rows, two=rows), "spans over": root / "far.xlsx"}
    causes["formula"] = workbook(root / "failed.xlsx", one=[rows[0], ["images/a00.png", "#N/A"]])
    for cause, file in causes.items():
        with pytest.raises(kr.KSPDError, match=cause):
            read_data(file)


@pytest.mark.parametrize(
    ("label", "cause"),
    [
        ("4.01235E+12", "rounded"),
        ("4,01235E+12", "rounded"),
        ("1e+05", "rounded"),
        ("101.0", "pandas"),
        ("2-Sep", "date"),
        ("2024-03-01", "date"),
        ("#REF!", "formula"),
        ("#BEZUG!", "formula"),
        ("02. Sep", "date"),
        ("CafÃ©", "encoding"),
        ("GroÃŸ", "encoding"),
        ("Caf√©", "encoding"),
    ],
)
def test_a_label_that_a_tool_has_changed_is_refused_unless_it_is_vouched_for(label, cause, root):
    (root / "t.csv").write_text(f'path,label\nimages/a00.png,x\nimages/a01.png,"{label}"', encoding="utf-8")
    for data in (root, root / "t.csv"):
        with pytest.raises(kr.KSPDError, match=f"line 3 has the label .*{cause}"):
            read_data(data)
    (root / "t.csv").write_text(f'path,label\nimages/a01.png,"\'{label}"', encoding="utf-8")
    assert read_data(root / "t.csv").classes == [label]
    assert read_data([(root / "images/a00.png", label)]).classes == [label]


def test_r_s_missing_value_is_no_class(root, caplog):
    (root / "t.csv").write_text('"","path","label"\n"1","images/a00.png","1.0"\n"2","images/a01.png",NA\n"3",a.png,1.5')
    assert read_data(root / "t.csv").classes == ["1.0", "1.5"]
    (root / "t.csv").write_text("path,label\nimages/a00.png,NA")
    assert read_data(root / "t.csv").classes == ["NA"]
    assert "line 2 has the label NA, which R" in caplog.text


def test_an_index_refuses_labels_that_have_lost_their_zeros(root, model_folder):
    (root / "first.csv").write_text("path,label\nimages/a00.png,007\nimages/a01.png,008")
    (root / "second.csv").write_text("path,label\nimages/a02.png,7")
    with kr.Index.build(root.parent / "index", root / "first.csv", model_folder) as index:
        with pytest.raises(kr.KSPDError, match="label '7', and the index has the class '007'"):
            index.add(root / "second.csv")
        assert len(index) == 2


@pytest.mark.parametrize("prefix", ["/data/upload/7/", "D:\\work\\images\\", "s3://bucket/"])
def test_another_machine_s_paths_find_the_files_beside_the_table(prefix, root, caplog):
    (root / "t.csv").write_text(lines("image,label", prefix + "{id}.png,{label}"))
    assert found(root / "t.csv") == IMAGES
    assert "from another place" in caplog.text


def test_two_files_of_another_machine_are_not_one_namesake_here(root):
    (root / "t.csv").write_text("path,label\n/mnt/cat/a00.png,cat\n/mnt/dog/a00.png,dog")
    assert found(root / "t.csv") == []


@pytest.mark.parametrize("header", ["path,species,individual_id", "image,species,individual_id"])
def test_a_species_is_not_preferred_to_an_individual(header, root):
    (root / "t.csv").write_text(f"{header}\nimages/a00.png,orca,1\nimages/a01.png,orca,2\nimages/a02.png,beluga,3")
    for data in (root, root / "t.csv"):
        with pytest.raises(kr.KSPDError, match="label=species or --column label=individual_id"):
            read_data(data)


def test_a_class_s_name_is_preferred_to_its_number(root):
    (root / "t.csv").write_text("image,class_id,class_name\na00.png,0,wren\na01.png,1,robin")
    assert read_data(root / "t.csv").classes == ["robin", "wren"]
