import csv
import datetime
import gzip
from dataclasses import replace
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file

from rayscreen.deploy.conventions import Conventions
from rayscreen.errors import RayscreenError
from rayscreen.runs.tables import table as limits
from rayscreen.runs.tables.read import Request, read_chunks, read_table
from rayscreen.runs.tables.table import ReadOptions

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "city": pd.array(["Zürich", "Köln, Alt", "São Paulo"] * 4, dtype="str"),
        "day": pd.date_range("2024-01-05", periods=12, freq="9D").astype("datetime64[us]"),
        "area": rng.normal(0, 30, 12).round(2),
        "price": rng.uniform(500, 90_000, 12).round(1),
    }
)
CSV = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *LINES = CSV.splitlines(keepends=True)
BODY = "".join(LINES)

# Without a time, as each process must give a test the same name.
gzipped = partial(gzip.compress, mtime=0)


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data [1]*.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, ReadOptions(**options))

    return read


def assert_reads(table, expected=FRAME):
    assert not table.faults
    pd.testing.assert_frame_equal(table.frame.reset_index(drop=True), expected, check_exact=True)


def spelt(number, sep=";"):
    return FRAME.to_csv(index=False, sep=sep, float_format=number)


SAME = {
    "plain": CSV,
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "bom": CSV.encode("utf-8-sig"),
    "utf-16": FRAME.to_csv(index=False, sep="\t").encode("utf-16"),
    "windows": CSV.encode("cp1252"),
    "gzip": gzipped(CSV.encode()),
    "parquet": FRAME.to_parquet(),
    "bars": FRAME.to_csv(index=False, sep="|"),
    "spaces": FRAME.to_csv(index=False, sep=" ").replace(" 2024", "    2024"),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "thousands commas": spelt(lambda x: f"{x:,}", ","),
    "thousands points": spelt(lambda x: f"{x:,}".translate(str.maketrans(",.", ".,"))),
    "thousands spaces": spelt(lambda x: f"{x:,}".translate(str.maketrans(",.", "\xa0,"))),
    "accounting": spelt(lambda x: f"(${-x:,})" if x < 0 else f"${x:,}"),
    "minus sign": spelt(lambda x: str(x).replace("-", "−")),
    "day first": FRAME.to_csv(index=False, date_format="%d/%m/%Y"),
    "month first": FRAME.to_csv(index=False, date_format="%m/%d/%y"),
    "dots": FRAME.to_csv(index=False, date_format="%d.%m.%Y"),
    "month names": FRAME.to_csv(index=False, date_format="%B %d, %Y"),
    "title": "Prices, 2024\n\n" + CSV,
    "padded title": "Prices,,,\nExported:,2024-05-01,,\n,,,\n" + CSV,
    "comments": "# one, two, three, four\n# five\n" + CSV,
    "commented header": "# " + FRAME.to_csv(index=False, sep=" "),
    "single quotes": FRAME.to_csv(index=False, quotechar="'", quoting=csv.QUOTE_ALL),
    "separator line": "sep=,\n" + CSV,
    "two headers": "Place,Place,Value,Value\n" + CSV,
    "units": HEADER + ",,m2,EUR\n" + BODY,
    "empty rows": HEADER + LINES[0] + "\n  \n,,,\n" + "".join(LINES[1:]) + ",,,\n\n",
    "joined files": HEADER + LINES[0] + HEADER + "".join(LINES[1:]),
    "empty columns": CSV.replace("\n", ",,\n"),
    "footer": CSV + "Total,,1,2\n\nSource: the land registry\n",
    "sums": CSV + f",,{FRAME.area.sum()},{FRAME.price.sum()}\n",
    "letter case": CSV.replace("Zürich", "ZÜRICH ", 1),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_reads_the_same_however_it_was_saved(read, name):
    assert_reads(read(SAME[name]))


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), ("\t", ","), (" ", ".")])
def test_no_row_is_lost_without_a_header(read, sep, decimal):
    numbers = FRAME[["area", "price"]]
    table = read(numbers.to_csv(index=False, header=False, sep=sep, decimal=decimal))
    assert_reads(table, numbers.set_axis(["column1", "column2"], axis=1))


def test_aligned_numbers_then_a_tab(read):
    table = read('18.0   8   130.0  1\t"ford torino"\n9.5    4   ?      2\t"vw 1131"\n' * 3)
    assert table.frame.iloc[1].fillna(-1).tolist() == [9.5, 4, -1, 2, "vw 1131"]


@pytest.mark.parametrize(
    "names", [["0", "1", "2"], ["2019", "2020", "2021"], ["400", "410", "425", "430", "fat"]]
)
def test_numbers_can_be_names(read, names):
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(5, len(names))), columns=names)
    assert_reads(read(frame.to_csv(index=False)), frame)


def test_r_leaves_its_row_names_out_of_the_header(read):
    table = read('"a" "b"\n"1" 0.5 7\n"2" 1.5 8\n"3" 2.5 9\n')
    assert table.frame[["a", "b"]].to_numpy().tolist() == [[0.5, 7], [1.5, 8], [2.5, 9]]


def test_a_name_in_braces_is_not_json(read):
    assert list(read("{x},y\n1,2\n").frame) == ["{x}", "y"]


def test_repeated_names_stay_apart(read):
    assert read("a,a,a_2\n1,5,3\n").frame.iloc[0].to_dict() == {"a": 1, "a_2_2": 5, "a_2": 3}


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1", "?", "NA", "", "n/a", "None", "2"], {}, [1, *[np.nan] * 5, 2]),
        (["1", "-999.0", "ND"], {"missing": ("-999", "nd")}, [1, np.nan, np.nan]),
        (["15%", "2.5 %"], {}, [0.15, 0.025]),
        (["08:30", "17:45:00"], {}, [8.5, 17.75]),
        (["1.234", "987"], {"decimal": "comma"}, [1234, 987]),
        (["1,234", "987"], {"decimal": "comma"}, [1.234, 987]),
        (["1,234", "12,345,678"], {}, [1234, 12345678]),
    ],
)
def test_numbers(read, cells, options, expected):
    table = read("x;y\n" + "".join(f"{cell};1\n" for cell in cells), **options)
    np.testing.assert_array_equal(table.frame.x, expected)


@pytest.mark.parametrize(
    ("cell", "options", "expected"),
    [
        ("2024-03-01T10:30:15.25+05:30", {}, "2024-03-01 05:00:15.25"),
        ("2024-03-01 23:00-02", {}, "2024-03-02 01:00"),
        ("3/25/2024 12:05 AM", {}, "2024-03-25 00:05"),
        ("Mon, 4 Mar 2024 1:05 pm", {}, "2024-03-04 13:05"),
        ("01/02/2024", {"date_order": "mdy"}, "2024-01-02"),
        ("24/01/02", {"date_order": "ymd"}, "2024-01-02"),
        ("99/01/31", {}, "1999-01-31"),
        ("31/01/24", {"date_order": "dmy"}, "2024-01-31"),
        ("01.02.2024", {}, "2024-02-01"),
        ("2024-03", {}, "2024-03-01"),
    ],
)
def test_dates(read, cell, options, expected):
    assert read(f"x;y\n{cell};1\n", **options).frame.x.iloc[0] == pd.Timestamp(expected)


def test_one_column_shows_the_spelling_of_another(read):
    frame = read("a;b;c;d\n1.234;0,5;01/02/2024;25/02/2024\n").frame
    assert (frame.a.iloc[0], frame.c.iloc[0]) == (1234, pd.Timestamp("2024-02-01"))


@pytest.mark.parametrize(
    ("cells", "words"),
    [
        (["1.5", "2.5", "about 3", "4"], ["row 5", "'about 3'", "--missing"]),
        (["1", "2", "inf"], ["row 5", "'inf'"]),
        (["1", "2", "-"], ["row 5", "'-'"]),
        (["$1", "$2", "€3"], ["row 5", "€3"]),
        (["1.5", "2.5", "3,5"], ["row 5", "3,5"]),
        (["987", "1,234"], ["row 4", "1234 or 1.234", "--decimal"]),
        (["01/01/2024", "01/02/2024"], ["row 4", "01 February", "--date-order"]),
        (["24/01/31", "24/02/01"], ["row 3", "31 January 2024", "--date-order ymd"]),
        (["2024-01-05", "2024-01-06", "2024-02-31"], ["row 5", "not a date"]),
        ([f"{n} kg" for n in range(12)], ["row 3", "unit"]),
        (["AA"] * 5 + ["aa"] * 4, ["row 8", "case"]),
    ],
)
def test_a_doubtful_cell_is_named_by_column_and_file_row(read, cells, words):
    faults = read("x;y\n\n" + "".join(f"{cell};1\n" for cell in cells)).faults
    assert list(faults) == ["x"]
    assert all(word in faults["x"] for word in ["'x'", *words]), faults


def test_words_that_only_resemble_values_stay_text(read):
    frame = read("a,b,c,d\nNone,1st,A1,9007199254740993\n-,2nd,B2,9007199254740992\n").frame
    assert frame.iloc[0].tolist() == ["None", "1st", "A1", "9007199254740993"]
    assert read("a,b\n007,1\n4+,2\n", categorical=("A",)).frame.a.tolist() == ["007", "4+"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (HEADER, "no data"),
        (CSV + "Bern,2024-01-01,1\n", "row 14 has 3 fields"),
        (CSV + "Bern,2024-01-01,1,5,2\n" + BODY, "row 14 has 5 fields"),
        ('a,b\n1,x\n2,"y\n3,z\n', "row 3 has a misplaced or unclosed quote"),
        ("5,about 2,3\n" + "4,1,7\n" * 3, "--header none"),
        ('[{"a": 1}]', "JSON"),
        ("a,b\nx,1\nТомск,2\n".encode("cp1251"), "row 3 .* --encoding"),
        ("城市,价格\n1,2\n".encode("gb18030"), "--encoding"),
        (bytes(range(256)) * 9, "not text"),
        (gzipped(CSV.encode())[:-20], "cut short"),
        (FRAME.to_parquet()[:-20], "cut short"),
        (b"PK\x03\x04 and no more", "workbook"),
        ("1 1:2\n" * 30 + "2 1:x\n", "row 31"),
        ("1 99999999:2\n", "limit"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_the_cause(read, content, message):
    with pytest.raises(RayscreenError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(RayscreenError, match=r"absent\.csv: no such file"):
        read_table(tmp_path / "absent.csv")


def test_limits(read):
    with pytest.raises(RayscreenError, match="1,000,000 rows"):
        read("a,b\n" + "1,2\n" * (limits.MAX_ROWS + 2_000))
    with pytest.raises(RayscreenError, match="20,001 columns"):
        read("1," * limits.MAX_COLUMNS + "1\n", delimiter=",")


def test_options_override(read):
    assert_reads(read("a,b,c,d\ne,f,g,h\n" + CSV, header=3))
    table = read("имя:x\nя:1\n".encode("cp1251"), encoding="cp1251", delimiter=":")
    assert table.frame.iloc[0].to_dict() == {"имя": "я", "x": 1}
    assert len(read("a,b\nc,d\n", header=0).frame) == 2


def test_workbook(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me", "version", 2])
    sheet = book.create_sheet("Data")
    for row in [[], [None, "Prices"], [None, *FRAME.columns], *FRAME.to_numpy().tolist()]:
        sheet.append([None, *row] if len(row) == 4 else row)
    other = book.create_sheet("Other")
    for row in [["a", "b", "c"], [1.234, "0,5", datetime.time(6, 30)], [987, 2, None]]:
        other.append(row)
    book.save(path := tmp_path / "book.xlsx")
    table = read_table(path)
    assert_reads(table)
    assert table.frame.index[0] == 4
    assert read_table(path, ReadOptions(sheet="other")).frame.iloc[0].tolist() == [1.234, 0.5, 6.5]
    with pytest.raises(RayscreenError, match="'Data', 'Other'"):
        read_table(path, ReadOptions(sheet="4"))


def test_parquet_puts_the_index_first_and_keeps_categories(read):
    frame = pd.DataFrame({"zip": pd.Categorical(["01", "02"]), "y": [1, None]}, index=[7, 3])
    table = read(frame.to_parquet()).frame
    assert table.iloc[0].tolist() == [7, "01", 1]
    assert np.isnan(table.y.iloc[1])


def test_arff(read):
    table = read(
        "% note\n@RELATION r\n@attribute 'engine size' real\n@attribute doors { 2, 4}\n"
        "@attribute name string\n@data\n1.5, 4, 'a, b'\n% note\n?,2,\"it's\"\n{0 3, 2 c}\n"
    )
    assert table.frame.fillna(-1).to_dict("list") == {
        "engine size": [1.5, -1, 3],
        "doors": ["4", "2", "2"],
        "name": ["a, b", "it's", "c"],
    }
    assert table.frame.index.tolist() == [7, 9, 10]


@pytest.mark.parametrize("zero_based", [False, True])
def test_libsvm(tmp_path, zero_based):
    X, y = np.array([[0, 0, 0], [0.5, 0, 2], [0, -1, 0]]), np.array([1.5, 2, 3])
    dump_svmlight_file(X, y, str(path := tmp_path / "data"), zero_based=zero_based)
    table = read_table(path)
    np.testing.assert_array_equal(table.frame, np.c_[y, X])
    assert table.target == "label"
    (chunk,) = read_chunks(path, Request({"feature2": "number", "feature9": "number"}))
    np.testing.assert_array_equal(chunk.frame, np.c_[X[:, 1 + zero_based], np.zeros(3)])


def test_a_stream_keeps_to_one_spelling(tmp_path):
    path, request, n = tmp_path / "long.csv", Request({"x": "number"}), limits.block_rows(2)
    request = replace(request, conventions=Conventions({"x": "comma"}))
    path.write_text("x;y\n" + "0,5;1\n" * n + "1.234;1\n")
    assert [chunk.frame.x.iloc[-1] for chunk in read_chunks(path, request)] == [0.5, 1234]
    path.write_text("x;y\n" + "0,5;1\n" * n + "1.5;1\n")
    with pytest.raises(RayscreenError, match=f"row {n + 2}"):
        list(read_chunks(path, request))


def test_one_column_with_decimal_commas(tmp_path):
    (path := tmp_path / "new.csv").write_text("Floor area\n1,5\n2,25\n")
    (chunk,) = read_chunks(path, Request({"floor area": "number"}))
    assert chunk.frame["floor area"].tolist() == [1.5, 2.25]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x\n\n1\n\n\n2\n\n", [np.nan, 1, np.nan, np.nan, 2]),
        (pd.Series([1, None, 2, None], name="x").to_csv(index=False), [1, np.nan, 2, np.nan]),
        ("Title\n\nx,y\n1,5\n,\n\n2,6\n3,7\n,\n", [1, np.nan, 2, 3]),
    ],
)
def test_an_empty_row_is_a_missing_value_for_a_model_of_one_column(tmp_path, content, expected):
    (path := tmp_path / "new.csv").write_text(content)
    (chunk,) = read_chunks(path, Request({"x": "number"}))
    np.testing.assert_array_equal(chunk.frame.x, expected)


def test_the_training_files_code_page_applies_unless_the_file_is_unicode(tmp_path):
    request = Request({"city": "text"}, layout={"encoding": "cp1250"})
    for encoding in ("cp1250", "utf-8"):
        (path := tmp_path / "new.csv").write_text("city,x\nŁódź,1\n", encoding=encoding)
        (chunk,) = read_chunks(path, request)
        assert chunk.frame.city.tolist() == ["Łódź"]


def test_skipped_rows_are_reported(read):
    table = read("Prices\n\n" + HEADER + LINES[0] + ",,,\n" + BODY + "\nSource: a registry\n")
    assert table.frame.index.tolist() == [4, *range(6, 18)]
    assert [note.split("row ")[1].split()[0].rstrip(".") for note in table.notes] == [
        "1",
        "19",
        "5",
    ]


def test_a_mangled_file_is_read_or_refused_but_never_crashes(read):
    draw = np.random.default_rng(0)
    junk = [*',;\n" \t#:.%$\0²٣', "1e999", "Total", "2024-13-45", "12:00"]
    outcomes = set()
    for _ in range(25):
        text = CSV
        for at in draw.integers(len(CSV), size=3):
            text = text[:at] + junk[draw.integers(len(junk))] + text[at + 1 :]
        try:
            outcomes.add(bool(read(text).faults))
        except RayscreenError:
            outcomes.add("refused")
    assert outcomes >= {True, "refused"}
