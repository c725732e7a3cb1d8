"""Files from laboratories and loggers: which rows are samples, and what the columns are called."""

import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayscreen.errors import RayscreenError
from rayscreen.runs.tables.read import Request, read_chunks, read_table
from rayscreen.runs.tables.selection import Roles, select
from rayscreen.runs.tables.table import ReadOptions

NUMBERS = np.random.default_rng(0).uniform(1, 50, (12, 3)).round(2)
NAMES = ["ph", "temp", "yield"]
HEADER = ["sample", *NAMES]
ROWS = [[f"S{at}", *row] for at, row in enumerate(NUMBERS.tolist())]
BY_SITE = [["ABC"[at // 4], *row] for at, row in enumerate(NUMBERS.tolist())]


@pytest.fixture
def save(tmp_path):
    def save(rows, sep=","):
        lines = (row if isinstance(row, str) else sep.join(map(str, row)) for row in rows)
        text = "\n".join(lines) + "\n"
        text = re.sub(r"\.(?=\d)", ",", text) if sep == ";" else text
        (path := tmp_path / "data.txt").write_text(text)
        return path

    return save


def summary(label, statistic, rows=slice(None)):
    return [label, *statistic(NUMBERS[rows], axis=0).round(2).tolist()]


def with_subtotals(label, statistic=np.sum, rows=BY_SITE):
    table = [HEADER]
    for at, site in zip((0, 4, 8), "ABC", strict=True):
        table += [*rows[at : at + 4], summary(label.format(site), statistic, slice(at, at + 4))]
    return table


def assert_samples(frame):
    np.testing.assert_array_equal(frame.iloc[:, -3:], NUMBERS)


def for_model(path, names=NAMES, categories=(), **options):
    request = Request(dict.fromkeys(names, "number"), categories={"grade": categories})
    (chunk,) = read_chunks(path, request, ReadOptions(**options))
    return chunk.frame


LIMITS = ["Detection limit", 0.01, 0.1, 0.05]
NO_SAMPLES = {
    "mean and sd": [HEADER, *ROWS, summary("Mean", np.mean), summary("SD", np.std)],
    "extremes": [HEADER, *BY_SITE, summary("Min", np.min), summary("Max.", np.max)],
    "count and median": [HEADER, *ROWS, ["n", 12, 12, 12], summary("Median:", np.median)],
    "mean on top": [HEADER, summary("Average (n=12)", np.mean), *ROWS],
    "numbered samples": [
        HEADER,
        *([at, *row[1:]] for at, row in enumerate(ROWS)),
        summary("Std. dev.", np.std),
    ],
    "limits": [HEADER, ["Unit", "pH", "degC", "g/L"], LIMITS, ["LOQ", 0.03, 0.3, 0.15], *ROWS],
    "limits of a second batch": [HEADER, *ROWS[:6], LIMITS, *ROWS[6:]],
    "subtotals": with_subtotals("Subtotal"),
    "totals": with_subtotals("Total"),
    "a spreadsheet's subtotals": [*with_subtotals("{} Total"), summary("Grand Total", np.sum)],
    "group means": with_subtotals("Average", np.mean),
    "subtotals without a label": with_subtotals("", rows=ROWS),
}


@pytest.mark.parametrize("sep", [",", ";"])
@pytest.mark.parametrize("name", NO_SAMPLES)
def test_summaries_and_limits_are_left_out_and_named(save, name, sep):
    table = read_table(path := save(NO_SAMPLES[name], sep))
    assert_samples(table.frame)
    assert_samples(for_model(path))
    notes = " ".join(table.notes).replace(",", " ").split()
    left_out = set(range(2, len(NO_SAMPLES[name]) + 1)) - set(table.frame.index)
    assert {str(row) for row in left_out} <= set(notes)


def test_a_summary_that_does_not_add_up_is_refused_and_both_options_work(save):
    path = save([HEADER, *ROWS[:6], ["Mean", 1, 2, 3], *ROWS[6:]])
    with pytest.raises(RayscreenError, match=r"row 8 \('Mean'\).*--skip 8 .*--keep-rows 8 "):
        read_table(path)
    assert_samples(read_table(path, ReadOptions(skip=[8])).frame)
    assert read_table(path, ReadOptions(keep_rows=[8])).frame.loc[8, "yield"] == 3


@pytest.mark.parametrize(
    "labels",
    [
        ["Good", "Average", "Poor", "Above average"] * 3,
        ["N", "SE", "S", "W"] * 3,
        ["Total phosphorus", "Nitrate", "Total nitrogen"] * 4,
        ["AL", "AK", "SD", "TX", "UT", "VT", "Max", "WA", "WI", "WV", "WY", "NY"],
        ["a", "b", "", "d", "e", "f", "", "h", "i", "j", "k", ""],
        ["mean", "sum", "first"] * 4,
        ["Subtotal", "Partial"] * 6,
        ["Partial"] * 7 + ["Subtotal"] * 5,
        ["above", "Detection limit", "Detection limit", "above"] * 3,
    ],
)
def test_samples_that_are_named_like_summaries_stay(save, labels):
    rows = [[label, *row[1:]] for label, row in zip(labels, ROWS, strict=True)]
    assert_samples(read_table(save([HEADER, *rows])).frame)


def test_a_rare_category_named_like_a_subtotal_is_not_dropped_unasked(save):
    labels = ["Distal", "Subtotal gastrectomy", "Distal", "Proximal"] * 3
    path = save([HEADER, *([label, *row[1:]] for label, row in zip(labels, ROWS, strict=True))])
    with pytest.raises(RayscreenError, match="--keep-rows 3,7,11 "):
        read_table(path)
    assert_samples(read_table(path, ReadOptions(keep_rows="3,7,11")).frame)


def test_weights_follow_their_rows_when_the_sums_are_left_out(save):
    rows = [f"{x},{y},{{2}}" for x, y in [*NUMBERS[:, :2], NUMBERS[:, :2].sum(axis=0)]]
    path = save(["@relation r", "@attribute x real", "@attribute y real", "@data", *rows])
    assert select(read_table(path), Roles("y")).weights.tolist() == [2] * 12


@pytest.mark.parametrize("remark", ["below detection limit", "LOD", "mean"])
def test_a_remark_beside_a_samples_numbers_is_no_label(save, remark):
    rows = [[*row, remark if row is ROWS[-1] else ""] for row in ROWS]
    assert_samples(read_table(save([[*HEADER, "remark"], *rows])).frame[NAMES])


def test_means_under_an_unknown_label_are_refused(save):
    path = save([HEADER, *ROWS, summary("Gemiddelde", np.mean), summary("Spreiding", np.std)])
    with pytest.raises(RayscreenError, match="--skip 14,15 "):
        read_table(path)
    assert len(read_table(path, ReadOptions(keep_rows="14,15")).frame) == 14


def test_small_whole_numbers_that_add_up_by_chance_stay(save):
    rng = np.random.default_rng(1)
    for label in ["", "Average", "N", "Max"] * 10:
        rows = [[rng.choice(["a", "b"]), *rng.integers(1, 6, 3)] for _ in range(20)]
        rows[rng.integers(1, 19)][0] = label
        assert len(read_table(save([HEADER, *rows]), ReadOptions(delimiter=",")).frame) == 20


def test_a_models_category_is_a_sample_even_where_it_adds_up(save):
    path = save(["grade,x", "Good,1", "Poor,3", "Average,2", "Total,4"])
    assert for_model(path, ["x"], categories=["Average", "Total"]).x.tolist() == [1, 3, 2, 4]


@pytest.mark.parametrize("second", [["", "", "Avg", "Smp", "Avg"], ["", "", "Avg", "Avg", "Avg"]])
@pytest.mark.parametrize("about", ["TOA5,st1,CR300,12,Std.1,CPU:a.CR3,99,Hourly", "TOA5,a,b,12,c"])
def test_a_loggers_header(save, about, second):
    top = [about, ["TIMESTAMP", "RECORD", *NAMES], "TS,RN,pH,Deg C,g/L", second]
    rows = [[f"2024-03-01 {at:02}:00:00", at, *row[1:]] for at, row in enumerate(ROWS)]
    frame = read_table(save(top + rows)).frame
    assert list(frame) == top[1]
    assert_samples(frame)
    np.testing.assert_array_equal(for_model(save(top + rows[:1])), NUMBERS[:1])


@pytest.mark.parametrize(
    ("rows", "message", "skip"),
    [
        ([HEADER, "5s,12n,12n,12n", *ROWS], "row 2 .* --skip 2 ", "2"),
        (["Riverside", "12.5,48.1,m,2,3", *NUMBERS.tolist()], "row 2 .* --skip 1,2 ", "1,2"),
        (["a,b,c,d,e", *NUMBERS.tolist()], "row 1 was taken .* --skip 1 ", 1),
        (['"Run 7', HEADER, *ROWS], "--skip", "1"),
        (
            [HEADER, *ROWS[:5], "S,4", "5,6", *ROWS[5:]],
            "row 7 .* --skip 7",
            ["7-8", "99-999999999"],
        ),
    ],
)
def test_a_doubtful_row_is_named_and_skip_leaves_it_out(save, rows, message, skip):
    with pytest.raises(RayscreenError, match=message):
        read_table(path := save(rows))
    frame = read_table(path, ReadOptions(skip=skip)).frame
    assert_samples(frame)
    assert frame.index[-1] == len(rows)


def test_skip_applies_to_every_format(save, tmp_path):
    frame = pd.DataFrame(NUMBERS, columns=NAMES)
    frame.to_parquet(parquet := tmp_path / "a.parquet")
    frame.to_excel(book := tmp_path / "a.xlsx", index=False)
    libsvm = save([f"{a} 1:{b} 2:{c}" for a, b, c in NUMBERS])
    for path, skip in [(parquet, "2-3,12"), (libsvm, "2-3,12"), (book, "3-4,13")]:
        expected = np.delete(NUMBERS, [1, 2, 11], axis=0)
        np.testing.assert_array_equal(read_table(path, ReadOptions(skip=skip)).frame, expected)
    assert for_model(save(["x", "1", "2", "3"]), ["x"], skip=[3]).x.tolist() == [1, 3]


def test_a_skipped_row_goes_with_all_its_lines(save):
    path = save([HEADER, '"spilt,', "then", 'redone",1,2,3', *ROWS])
    assert_samples(read_table(path, ReadOptions(skip=[2])).frame)


@pytest.mark.parametrize("skip", ["0", "3-2", "a", "1,", "-1"])
def test_a_bad_list_of_rows_is_refused(save, skip):
    with pytest.raises(RayscreenError, match="1,2,40-45"):
        read_table(save([HEADER, *ROWS]), ReadOptions(skip=skip))


@pytest.mark.parametrize("names", [["900", "902", "907"], ["900.0", "902.0", "907.0"]])
@pytest.mark.parametrize("title", [[], ["Spectra of 3 May", ""]])
def test_predict_finds_the_header_by_the_models_names(save, names, title):
    assert_samples(for_model(save([*title, "sample,900,902,907", *ROWS]), names))
    assert_samples(for_model(save([*title, "900,902,907", *NUMBERS.tolist()]), names))
    assert_samples(for_model(save(NUMBERS.tolist()), names))
    with pytest.raises(RayscreenError, match="lacks the column '907"):
        for_model(save(["900,902,908", *NUMBERS.tolist()]), names)


def test_without_a_model_uneven_wavelengths_need_header(save):
    path = save(["sample,899,900,902,907", *(["S", 1, *row] for row in NUMBERS.tolist())])
    with pytest.raises(RayscreenError, match="--header 1 "):
        read_table(path)
    assert_samples(read_table(path, ReadOptions(header=1)).frame[["900", "902", "907"]])


def test_a_row_of_small_numbers_is_not_taken_for_names(save):
    assert len(for_model(save(["2,0,1", "5,1,3"]), ["0", "1", "2"])) == 2
    assert len(read_table(save(["0,1,2", "5,1,3", "0,1,2", "4,9,2"])).frame) == 3


def workbook(path, rows, merges):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merges:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_merged_value_holds_for_all_its_cells(tmp_path):
    rows = [[], [None, "Cubes"], [None, "mix", "cement", "age"], [None, None, "kg", "d"]]
    rows += [[None, "M1", 340, 7], [None, None, None, 28], [None, "M2", 90], [None, None, None, 3]]
    rows += [[None, "Source: the laboratory"]]
    merges = ["B2:D2", "B3:B4", "B5:B6", "C5:C6", "B7:B8", "C7:D7", "B9:D10"]
    assert read_table(workbook(tmp_path / "a.xlsx", rows, merges)).frame.fillna(0).to_dict(
        "list"
    ) == {
        "mix": ["M1", "M1", "M2", "M2"],
        "cement": [340, 340, 90, 0],
        "age": [7, 28, 90, 3],
    }


def test_merged_cells_of_opendocument(tmp_path):
    def cell(value, more=""):
        kind = f'"float" office:value="{value}"' if isinstance(value, int) else '"string"'
        return f"<table:table-cell office:value-type={kind} {more}><text:p>{value}</text:p></table:table-cell>"  # noqa: E501

    rows = [cell("a") + cell("b"), cell(1) + cell(5, 'table:number-rows-spanned="2"')]
    rows += [cell(2) + "<table:covered-table-cell/>"]
    spaces = (
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with zipfile.ZipFile(path := tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            '<table:table table:name="S">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert read_table(path).frame.to_dict("list") == {"a": [1, 2], "b": [5, 5]}


@pytest.mark.parametrize("extra", [[], ["", "flow"], ["flow", ""]])
def test_names_are_joined_from_two_rows(save, tmp_path, extra):
    upper = ["Sample", "Inlet", "", "Outlet", "", *extra[:1]]
    lower = ["", "pH", "COD", "pH", "COD", *extra[1:]]
    rows = [upper, lower, *([*row, 7.5, 1][: len(upper)] for row in ROWS)]
    names = ["Sample", "Inlet pH", "Inlet COD", "Outlet pH", "Outlet COD", "flow"][: len(upper)]
    for path in (save(rows), workbook(tmp_path / "a.xlsx", rows, ["A1:A2", "B1:C1", "D1:E1"])):
        frame = read_table(path).frame
        assert list(frame) == names
        assert_samples(frame[names[1:4]])
        assert_samples(for_model(path, names[1:4]))
        assert_samples(for_model(path, ["Inlet", "column3", "Outlet"]))  # as 0.1.0 named them


def test_parquets_strings_stay_text(tmp_path):
    days = pd.date_range("2024-01-01", periods=42)
    frame = pd.DataFrame({"zip": ["01234", "1234", "NA"] * 14, "day": days.astype(str)})
    frame.assign(y=[f"{at}.5" for at in range(42)]).to_parquet(path := tmp_path / "a.parquet")
    table = read_table(path).frame
    assert table.zip.tolist() == frame.zip.tolist()
    assert table.day.tolist() == days.tolist()
    assert table.y.iloc[1] == 1.5
    pq.write_table(pa.table({"zip": pa.array(["7", "01", "2"], pa.string_view())}), path)
    assert read_table(path, ReadOptions(skip=[1])).frame.zip.tolist() == ["01", "2"]
    assert for_model(path, ["zip"]).zip.tolist() == [7, 1, 2]


ARFF = [
    "@relation sales",
    "@attribute day date \"MM/dd/yyyy 'at' HH:mm\" % local time",
    "@attribute region {NA,'50%, or so',null} % three",
    "@attribute y numeric",
    "@data",
]


def test_arff_keeps_its_declarations(save):
    rows = ["'01/02/2020 at 06:30',NA,1 % it's checked", "?, '50%, or so',2", "?,null,3", "?,?,4"]
    frame = read_table(save(ARFF + rows)).frame
    assert frame.day.dropna().tolist() == [pd.Timestamp("2020-01-02 06:30")]
    assert frame.region.fillna("").tolist() == ["NA", "50%, or so", "null", ""]
    assert frame.y.tolist() == [1, 2, 3, 4]
    with pytest.raises(RayscreenError, match=r"'day', row 6: .* declared format"):
        read_table(save([*ARFF, "'31/01/2020 at 06:30',NA,1"]))


def test_arffs_weights_weigh_the_rows(save):
    rows = [f"{at * at},{at % 5}" for at in range(10)] + ["7,2,{2.5}", "{0 3, 1 4}, {3}", "8,1,{0}"]
    path = save(["@relation r", "@attribute x real", "@attribute y real", "@data", *rows])
    dataset = select(read_table(path), Roles())
    assert (dataset.target_name, dataset.layout["columns"]) == ("y", ["x", "y"])
    assert dataset.weights.tolist() == [1] * 10 + [2.5, 3]
    assert for_model(path, ["x", "y"]).x.tolist()[-3:] == [7, 3, 8]
