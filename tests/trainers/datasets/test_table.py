import csv
import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from trainers.datasets import table

VALUES = [[1200.5, -2, 3], [0.25, 5, 6]]
SAVED = Path(__file__).with_name("tables")
ROWS = "1200.5,-2,3\n0.25,5,6\n"


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c\n" + ROWS,
        '"a";"b";"c"\n1200,5;-2;3\n0,25;5;6\n',
        "sep=;\na;b;c\n1.200,5;-2;3\n,25;5;6\n",
        'a,b,c\n"1,200.50",\u22122,+3\n2.5E-1,5,6.\n',
        'a,b,c\n"1200,5",-2,3\n"0,25",5,6\n',
        "a\tb\tc\t\n1200,5\t-2\t3\t\n0,25\t5\t6\t\n",
        "     a   b  c\n1200,5  -2  3\n  0,25   5  6\n",
        "a, b, c\n1200.5, -2, 3\n0.25, 5, 6\n",
        "| a | b | c |\n|---|---|---|\n| 1200.5 | -2 | 3 |\n| 0.25 | 5 | 6 |\n",
        "Sales in 2024,,\n,,\na,b,c\n1200.5,-2,3\n# 7,8,9\n\na,b,c\n0.25,5,6\n",
        "# a,b,c\n" + ROWS,
        "2,2,a,b,c\n" + ROWS,
        "2,2\na,b,c\n" + ROWS,
        ",a,b,c\n0,1200.5,-2,3\n1,0.25,5,6\n",
        '"a","b","c"\n"1",1200.5,-2,3\n"2",0.25,5,6\n',
        '"a","b","c"\n"7",1200.5,-2,3\n"3",0.25,5,6\n',
        ",Unnamed: 0,a,b,c\n9,4,1200.5,-2,3\n2,4,0.25,5,6\n",
        'a,b,"a\nnote",c\n1200.5,-2,"one,\n\n# 2,3,4\n""five""",3\n0.25,5,,6\n',
        "a,b,c,,\n1200.5,-2,3,,see page 3\n0.25,5,6,,\n",
        "a,b,c,note\n1200.5,-2,3,\n0.25,5,6,\n",
        "id,a,b,c,at\n#1,1200.5,-2,3,02.01.2024 10:30\n#2,0.25,5,6,03.01.2024 11:00\n",
    ],
)
def test_dialects_give_the_same_table(write, text):
    data = table.read(write(text))
    assert (data.columns, data.has_header) == (("a", "b", "c"), True)
    assert data.values.tolist() == VALUES


@pytest.mark.parametrize("title", ["", "Measurements\n", "# Measured in 2024\n"])
@pytest.mark.parametrize("delimiter", ",; \t")
def test_without_a_header_the_first_row_is_data(write, title, delimiter):
    data = table.read(write(title + ROWS.replace(",", delimiter)))
    assert (data.columns, data.has_header) == (("0", "1", "2"), False)
    assert data.values.tolist() == VALUES


def test_counting_row_is_a_header_only_above_floats(write):
    assert table.read(write("0,1,2\n1.0,2.5,3.0\n")).values.tolist() == [[1, 2.5, 3]]
    assert table.read(write("0,1,2\n1,2.5,3\n")).values.tolist() == [[0, 1, 2], [1, 2.5, 3]]
    assert table.read(write("0,1\n0.1,0.995\n")).values.tolist() == [[0, 1], [0.1, 0.995]]


@pytest.mark.parametrize(
    ("name", "columns", "first", "said"),
    [
        (
            "pandas-filtered-index",
            "area rooms price",
            [1200.5, 2300.75, 1500.5, 1750],
            "row labels",
        ),
        ("pandas-array-default", "0 1 2", [10.5, 40.5, 70.5], "row labels"),
        ("year-header", "2019 2020 2021", [1.5, 2.5, 3.5], "'country'"),
        ("hash-name", "area price", [1200.5, 850, 990, 1000], "4 rows"),
        ("notes-column", "area price", [1200.5, 850, 990, 1000], "'notes'"),
        ("blank-target-predict", "area rooms", [1200.5, 850, 990], "'price'"),
        ("date-col", "area price", [1200.5, 850], "'date'"),
    ],
)
def test_tables_as_people_save_them(name, columns, first, said):
    data = table.read(SAVED / f"{name}.csv")
    assert (data.columns, data.values[:, 0].tolist()) == (tuple(columns.split()), first)
    assert said in data.source


def test_a_mark_that_could_group_thousands_is_settled_by_decimal(write, refusal):
    path = SAVED / "german-thousands-mixed.csv"
    assert ":2: '1.250' could be 1250 or 1.250; pass --decimal" in refusal(table.read, path)
    assert table.read(path, decimal=",").values[:, -1].tolist() == [1250, 900, 2400]
    assert table.read(path, decimal=".").values[:, -1].tolist() == [1.25, 900, 2.4]
    assert table.read(write("a,b\n1.250,2\n3.125,4\n")).values[:, 0].tolist() == [1.25, 3.125]


@pytest.mark.parametrize("top", ["land,2019,2020", "land,2021,2020", "land,1990,total", ",0,1"])
def test_numbers_can_be_names(write, top):
    data = table.read(write(f"{top}\nPeru,2000,7\nChad,850,9\n"))
    assert (data.columns, len(data.values)) == (tuple(top.split(",")[1:]), 2)


def test_a_first_row_that_could_be_years_or_data_is_settled_by_header(write, refusal):
    path = write("Elm,1950,2000\nOak,850,900\n")
    assert ":1: 'Elm,1950,2000' could be a header or a row" in refusal(table.read, path)
    assert [len(table.read(path, header=given).values) for given in (True, False)] == [1, 2]
    assert len(table.read(write("2019,2020\n2020,2021\n")).values) == 2


def test_what_is_dropped_or_commented_out_is_reported(write):
    data = table.read(
        write("x,Größe,y,z\n1,?,2,0\n# 7,8,9,0\n3,5,4,0\n"), drop=["gro\u0308ße", "-1"]
    )
    assert data.values.tolist() == [[1, 2], [3, 4]]
    assert "1 commented out; dropped: 'Größe', 'z'" in data.source


def test_a_text_column_is_left_out_and_reported(write):
    data = table.read(write("town,x,y\nLe Havre,1,2\nRome,3,4\n"))
    assert (data.columns, data.values.tolist()) == (("x", "y"), [[1, 2], [3, 4]])
    assert "no numbers: 'town'" in data.source


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a,b,c\n" + ROWS + "1,2\n", ":4: expected 3 values and found 2"),
        ("1,2\n" + ROWS, ":1: expected 3 values and found 2"),
        ("a,b\n" + ROWS, ":1: this header is 2 wide"),
        ("x\n1,5\n2,5\n", ":1: this header is 1 wide"),
        ("a,b,c\n1,,3\n" + ROWS, ":2: column 'b' has an empty cell"),
        ("NA,NA,NA\n" + ROWS, ":1: column '0' has 'NA'"),
        ("oops,2,3\n" + ROWS, ":1: column '0' has 'oops'"),
        (ROWS + "#N/A,2,3\n", ":3: column '0' has '#N/A'"),
        (ROWS + "1,nan,3\n", ":3: column '1' has 'nan'"),
        (ROWS + "1,1e999,3\n", "too large"),
        ("a,b\n1,$2\n3,$4\n", ":2: column 'b' has '$2'"),
        ("a;b\n1,234;5\n", ":2: '1,234' could be 1234 or 1.234"),
        ("a;b\n1,5;2\n2.5;3\n", ":3: column 'a' has '2.5', but other cells have ','"),
        ("999999999999,2,a,b,c\n" + ROWS, ":1: the header claims 999,999,999,999 rows"),
        ("town,x\nRome,1\nOslo,2\nTotal,3\n", ":4: this is a row of totals"),
        ("a,b\n1.250,5\n900,6\n", ":2: '1.250' could be 1250"),
        ('x,y,note\n1,2,"open\n3,4,\n5,6,\n', ":2: a cell that starts here does not end"),
        ("a,b,c\n", "no rows"),
        ("", "no rows"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_line(write, refusal, text, cause):
    path = write(text)
    message = refusal(table.read, path)
    assert message.startswith(str(path))
    assert cause in message


def test_a_column_is_found_by_name_or_index(write, refusal):
    data = table.read(write("Fixed acidity,pH,PH\n" + ROWS))
    keys = ["FIXED_ACIDITY", "pH", "PH", 1, "1", -1, "-3"]
    assert [data.column(key) for key in keys] == [0, 1, 2, 1, 1, 2, 0]
    assert "[1, 2]" in refusal(data.column, "ph")
    assert "one of Fixed acidity, pH, PH, or an index from 0 to 2" in refusal(data.column, 3)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    values=arrays(
        float, st.tuples(st.integers(1, 5), st.integers(2, 4)), elements=st.floats(-1e30, 1e30)
    ),
    delimiter=st.sampled_from(",;\t |"),
    mark=st.sampled_from(".,"),
    header=st.booleans(),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, values, delimiter, mark, header):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    if header:
        writer.writerow(f"column {letter}" for letter in "abcd"[: values.shape[1]])
    writer.writerows([f"{value:.17g}".replace(".", mark) for value in row] for row in values)
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_text(text.getvalue())
    np.testing.assert_array_equal(table.read(path, decimal=mark).values, values)


@pytest.mark.parametrize(
    ("name", "delimiter", "skip", "last"),
    [
        ("boston_house_prices.csv", ",", 1, "MEDV"),
        ("winequality-red.csv", ";", 1, "quality"),
        ("winequality-white.csv", ";", 1, "quality"),
        ("diabetes_data_raw.csv.gz", None, 0, "9"),
        ("diabetes_target.csv.gz", None, 0, "0"),
    ],
)
def test_real_tables_agree_with_numpy(real_data, name, delimiter, skip, last):
    path = real_data / "regression" / name
    data = table.read(path)
    expected = np.loadtxt(path, delimiter=delimiter, skiprows=skip, ndmin=2)
    np.testing.assert_array_equal(data.values, expected, strict=True)
    assert data.columns[-1] == last
