import gzip
import io

import pandas as pd
import pytest

from sepbench import InputError, load_task
from sepbench_datasets.table.files import MAX_BYTES

CLEAN = "a,label,b\n1.5,NA,-2\n3,café,4e2\n5,NA,6\n7,café,1234\n"
FRAME = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False)
VALUES = [[1.5, -2], [3, 400], [5, 6], [7, 1234]]


@pytest.fixture
def read(tmp_path):
    def load(text, options="", name="t.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        task = load_task(f"{tmp_path / name}{options}")
        return task.rows.x.tolist(), [task.class_names[label].strip() for label in task.rows.y]

    return load


FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "title": "Measurements\n\n" + CLEAN,
    "padded title": '"Measurements, 2024",,\n,,\n' + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "letter case": CLEAN.replace("label", "LABEL"),
    "spaces": CLEAN.replace(",", " , "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "numbered columns": CLEAN.replace("a,label,b", "0,label,1"),
    "comma in a title": "Trees, measured 2024\n" + CLEAN,
    "details above": "Exported,2024\nSource,survey\n" + CLEAN,
    "commas in the header": CLEAN.replace(",", ";").replace("a;label;b", "a, m;label;b, cm"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "decimal commas under commas": "a, m, max;label;b\n" + CLEAN.replace(",", ";").replace(".", ",")[10:],
    "thousands commas": CLEAN.replace("1234", '"1,234.0"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234,0"),
    "thousands spaces": CLEAN.replace("1234", "1\xa0234"),
    "typographic minus": CLEAN.replace("-", "−"),
    "two kinds of accent": CLEAN.replace("7,café", "7,cafe\u0301"),
    "pandas' index": FRAME.to_csv(),
    "pandas' index, saved again": pd.read_csv(io.StringIO(FRAME.to_csv()), keep_default_na=False).to_csv(index=False),
    "R's write.csv": FRAME.set_axis(list("1234")).to_csv(quoting=2),
    "R's write.table": FRAME.set_axis(list("1234")).to_csv(sep="\t", index_label=False),
    "R's write.table, with spaces": FRAME.set_axis(list("1234")).to_csv(sep=" ", index_label=False, quoting=2),
    "id": FRAME.to_csv(index_label="Id"),
    "empty column": FRAME.assign(notes="").to_csv(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_give_the_clean_result(read, form):
    assert read(FORMS[form]) == (VALUES, ["NA", "café", "NA", "café"])


def test_tsv_and_decimal_commas(read):
    text = CLEAN.replace(",", "\t").replace(".", ",")
    assert read(text, ":decimal=comma", "T.TSV")[0] == VALUES


def test_an_ambiguous_mark_is_read_as_told(read):
    text = "a;label\n1,234;x\n2,500;y\n"
    assert read(text, ":decimal=comma")[0] == [[1.234], [2.5]]
    assert read(text, ":decimal=point")[0] == [[1234], [2500]]


def test_an_arrays_columns_may_keep_their_numbers(read):
    assert read(",0,1,kind\n0,5.5,6.5,x\n1,7,8,y\n") == ([[5.5, 6.5], [7, 8]], ["x", "y"])


def test_labels_stay_as_written(read):
    assert read("a,label\n1,01\n2,1\n3,NA\n4,True\n")[1] == ["01", "1", "NA", "True"]


def test_labels_that_look_alike_are_one_class(read):
    assert read("a,label\n1,1\n2,-1\n3,+1\n4,1.0\n")[1] == ["1", "-1", "1", "1"]
    assert read("a,label\n1,x\n2,y\n3, x \n4,x\n")[1] == ["x", "y", "x", "x"]


def test_a_long_file_is_typed_as_a_whole(tmp_path):
    (tmp_path / "t.csv").write_text("a,doors,label\n" + "0.5,2,x\n1.5,4,y\n" * 140_000 + "?,5more,x\n")
    x = load_task(f"{tmp_path / 't.csv'}:categories=doors").rows.x
    assert x[[0, -1]].tolist() == [[0.5, 1, 0, 0, 0], [0.5, 0, 0, 1, 1]]


def test_numbered_classes_are_in_numeric_order(tmp_path):
    (tmp_path / "t.csv").write_text("a,label\n1,10\n2,2\n3,-1\n")
    assert load_task(str(tmp_path / "t.csv")).class_names == ("-1", "2", "10")


def test_the_label_column_can_be_named(read):
    assert read("Kind,a\n0,1\n1,2\n", ":label=kind") == ([[1], [2]], ["0", "1"])


def test_scaling_is_asked_for(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{100.5 + i},{i % 2}\n" for i in range(20)))
    task = load_task(f"{tmp_path / 't.csv'}:scale=minmax")
    assert (task.train.x.min(), task.train.x.max(), len(task.rows)) == (0, 1, 20)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("4e2", "4_0"), "", "line 3, column 'b': '4_0' is not a finite number"),
        (CLEAN.replace("4e2", "4e40"), "", "line 3, column 'b': 4e.40 is too large"),
        (CLEAN.replace("\n5,NA", "\n5,"), "", "line 4, column 'label': the label is missing"),
        (CLEAN.replace("1.5", "1,5"), "", "line 2 has 4 cells, but the header on line 1 has 3"),
        (CLEAN + "Source: survey\n", "", "line 6 has 1 cells"),
        (CLEAN + CLEAN, "", "line 6, column 'a'"),
        (CLEAN.replace(",", ";"), ":decimal=comma", "'1.5' has another decimal mark"),
        (CLEAN.replace("3,café", '3,"café'), "", "line 3 has .*quotation mark"),
        (CLEAN.replace("3,café", '3,"café').replace("NA,6", 'NA",6'), "", "holds a line break"),
        (CLEAN, ":label=lable", "no column 'lable'. Did you mean 'label'"),
        (CLEAN.replace("a,label", "Label,label"), "", "2 columns are called 'label'"),
        ("1,2,x\n3,4,y\n5,6,x\n", "", "header seems to be missing"),
        ("0,1,x\n3,4,y\n5,6,x\n", "", "header seems to be missing"),
        (CLEAN.encode("utf-16-le").decode("latin-1"), "", "UTF-16 without a byte-order mark"),
        ("1,,\n3,4,y\n5,6,x\n", "", "header seems to be missing"),
        ("1,2,0\n3,4,1\n5,6,0\n", ":label=2", "header seems to be missing"),
        ("a,b\n0.5,1.5\n1,2.5\n", "", "no column looks like classes"),
        ("a,label\n0,1.5\n1,2\n", "", "line 2, column 'label': 1.5 is no class"),
        ("a,label\n1,0\n2,1\n3,NaN\n", "", "line 4, column 'label': the label is missing"),
        ("a,label\n1,0.0\n2,1.0\n3,NA\n", "", "line 4, column 'label': the label is missing"),
        ("a,label\n1,x\n2,y\n3,nan\n", "", "line 4, column 'label': the label is missing"),
        (CLEAN.replace("4e2", "about 4"), "", "line 3, column 'b': 'about 4' is not a finite number"),
        (CLEAN.replace("4e2", "inf"), "", "line 3, column 'b': inf is not a finite number"),
        ("a;label\n1,234;x\n2,500;y\n", "", "line 2, column 'a': the mark in '1,234' may.*decimal=comma"),
        ("a;label\n0,5;x\n1.234;y\n", "", "line 3, column 'a': the mark in '1.234' may"),
        ("a,label\n$5,x\n$6,y\n$5,y\n", "", "line 2, column 'a': .* is not a plain number"),
        ("label,a\nx,1\ny,2\nTotal,3\n", "", "line 4.* a row of totals"),
        ("label,a,b\nx,1,2\ny,2\n", "", "line 3 has 2 cells"),
        ("a,,label\n0,1,x\n1,2,y\n", "", "line 2.* a value, but no name"),
        (CLEAN, ":ignore=c", "ignore: there is no column 'c'"),
        (CLEAN, ":ranges=a:2..9", r"column 'a' spans \[1.5, 7\], which is outside 2..9"),
        (CLEAN, ":ranges=a:1-9", "is not like age:18..90"),
        ("a,label\n1,x\n2,x\n", "", "single class"),
        ("a,label\n", "", "no rows below the header"),
        ("", "", "no columns"),
    ],
)
def test_faults_are_named(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, options)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_windows_encodings_are_read(read, encoding):
    assert read(CLEAN, encoding=encoding) == (VALUES, ["NA", "café", "NA", "café"])


def _workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"about": ["a survey"]}).to_excel(book, sheet_name="notes")
        FRAME.to_excel(book, sheet_name="data", startrow=2, startcol=1)


WRITERS = {"t.csv.gz": FRAME.to_csv, "t.xlsx": _workbook, "t.parquet": FRAME.set_axis([9, 2, 4, 7]).to_parquet}


@pytest.mark.parametrize("name", WRITERS)
def test_other_formats_are_read_and_refused_if_cut_short(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    task = load_task(str(path))
    assert (task.rows.x.tolist(), task.rows.y.tolist(), task.class_names) == (VALUES, [0, 1, 0, 1], ("NA", "café"))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"not a whole {path.suffix} file"):
        load_task(str(path))


def test_two_sheets_of_data_are_asked_about(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        for name, copies in (("train", 9), ("test", 3)):
            pd.concat([FRAME] * copies).to_excel(book, sheet_name=name, index=False)
    with pytest.raises(InputError, match=r"sheet=train if .* sheet=test if"):
        load_task(str(path))
    assert len(load_task(f"{path}:sheet=test").rows) == 12


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setattr("sepbench_datasets.table.files.find_spec", lambda name: None)
    (tmp_path / "t.xlsx").touch()
    with pytest.raises(InputError, match=r'needs openpyxl.*pip install ".\[tables\]"'):
        load_task(str(tmp_path / "t.xlsx"))


def test_the_limit_holds_for_what_a_file_unpacks_to(tmp_path, monkeypatch):
    monkeypatch.setattr("sepbench_datasets.table.files.MAX_BYTES", 1000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode() * 100))
    with pytest.raises(InputError, match="limit is 1,000 bytes"):
        load_task(str(tmp_path / "t.csv.gz"))


def test_a_large_file_is_refused_unread(tmp_path):
    with (tmp_path / "t.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit is 200,000,000"):
        load_task(str(tmp_path / "t.csv"))


@pytest.mark.parametrize("slip", ["Oak", "oak.", "ｏａｋ"])
def test_a_class_typed_another_way_is_not_taken_for_a_new_one(tmp_path, slip):
    (tmp_path / "trees.csv").write_text(f"height,label\n1,oak\n2,ash\n3,{slip}\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"line 4.*also written 'oak'"):
        load_task(str(tmp_path / "trees.csv"))
