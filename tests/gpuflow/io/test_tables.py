import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow.errors import InputError
from gpuflow.io.exporters.tables import write_table
from gpuflow.io.tables import column_names, read_table

CLEAN = [[1.5, -2.0], [1234.25, 4.0]]


@pytest.fixture
def table(tmp_path):
    def write(content):
        path = tmp_path / "seeds.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        "x,y\n1.5,-2\n1234.25,4\n",
        "1.5,-2\n1234.25,4",
        "Y, X\r\n-2, 1.5\r\n4, 1234.25\r\n",
        "x;y\r1,5;-2\r1.234,25;4\r\x1a",
        "sep=;\nx;y\n1,5;\u22122\n1 234,25;4\n",
        'x,y\n"1,5",-2\n"1234,25",4\n',
        'x,y\n1.5,-2\n"1,234.25",4\n',
        "1,5 -2\n1234,25 4\n",
        "Seeds, north site\nExported,2026\n\nx,y,\n1.5,-2,\n,,\n1234.25,4,\n\n",
        "```csv\nx,y\n1.5,-2\n1234.25,4\n```\n",
        "My seeds\n1.5,-2\n1234.25,4\n",
        '# y x\n-2 1.5e0\n# the 5" pipe\n  4\t1.23425E+3\n',
        "# made by hand today\n1.5 -2\n1234.25 4\n",
        ",x,y\n0,1.5,-2\n1,1234.25,4\n",
        'name,x,y,note\n"a; b",1.5,-2,"two\nlines"\nwell 7,1234.25,4\n',
        "x\ty\n1,5\t-2\n1234,25\t4\n".encode("utf-16"),
        "\x1b[1mx,y\x1b[0m\n1.5,-2\n1234.25,4\n\n",
        "x|y\n1.5|-2\n1234.25|4\n".encode("utf-16-be"),
        "x;y\n1.5;-2\n1\u2019234.25;4\n".encode("cp1252"),
        '"x"\t"y"\n"1.5"\t"\u22122"\n"1234.25"\t"4"\n'.encode("utf-16-le"),
        "Höhe\nx;y\n1,5;-2\n1234,25;4\n".encode("cp1252"),
    ],
)
def test_every_spelling_gives_the_clean_table(table, content):
    found = read_table(table(content), ["x", "y"])
    pd.testing.assert_frame_equal(found, pd.DataFrame(CLEAN, columns=["x", "y"]), check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x;y\n1.234;2\n", "line 2, column 1: '1.234' may have a decimal mark or a thousands"),
        ("x\ty\n1\t2,500\n", "line 2, column 2: '2,500' may have"),
        ("x;y\n1.5;2\n1,5;2\n", "line 3, column 1: '1,5' has another decimal mark"),
        ("x,y\n1,5,2,5\n", "line 2: there are 4 values for 2 columns"),
        ("1,5,2,5\n", "4 columns and no header"),
        ("x\n1,5\n2,5\n", "two numbers or one with a decimal comma"),
        ("0,1\n1.5,2.5\n", "column numbers or data"),
        ("1,2x\n3,4\n5,6\n", "line 1, column 2: '2x' is not a number"),
        ("NA,NA\n3,4\n5,6\n", "line 1, column 1: 'NA' is not a number"),
        ("x,y\n1,2\n#N/A,4\n", "line 3, column 1: '#N/A'"),
        ("x,y\n,2\n3,4\n", "line 2, column 1: ''"),
        ("x,y\n1,2\n3\n", "line 3: there are 1 values"),
        ("x,y\n1_0,2\n", "'1_0' is not a number"),
        ("x,y\na,b\nc,d\n", "line 2, column 1: 'a' is not a number"),
        ('x,y,note\n1,2,"a\n3,4,b\n5,6,c"\n', "check its quotes"),
        ("name,x,y\na,1,2\nTotal,1,2\n", "line 3 looks like a summary row"),
        ("row,col\n1,2\n", r"no column named 'x' on line 1 \(row, col\)"),
        ("x,X,y\n1,2,3\n", "several columns named 'x'"),
        (" \n", "is empty"),
        (b"PK\x03\x04", "workbook"),
        (bytes(64), "not a text file"),
    ],
)
def test_doubts_are_named(table, content, message):
    with pytest.raises(InputError, match=message):
        read_table(table(content), ["x", "y"])


def test_columns_take_the_files_names_or_numbers(table):
    assert list(read_table(table(",Col,ROW\n0,1,2\n"))) == ["col", "row"]
    assert list(read_table(table("1 2 3\n"))) == [0, 1, 2]
    assert column_names(table("1 2 3\n")) is None
    assert column_names(table("Name;X\nwell;1,5\n")) == ["name", "x"]
    assert read_table(table("x,y"), ["y", "x"]).shape == (0, 2)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read .*none\.csv"):
        read_table(tmp_path / "none.csv")


@settings(max_examples=250)
@given(
    rows=st.lists(st.tuples(st.floats(), st.floats(), st.integers(-9999, 9999)), min_size=1),
    delimiter=st.sampled_from([",", ", ", ";", "\t", "  "]),
    mark=st.sampled_from(".,"),
    quoted=st.booleans(),
    header=st.sampled_from([None, "abc", "ABC"]),
    title=st.sampled_from([[], ["Survey"], ["", "Survey", ""]]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_any_dialect_is_read_exactly_or_called_ambiguous(
    table, rows, delimiter, mark, quoted, header, title, newline, encoding
):
    quote = '"' if quoted or mark in delimiter else ""
    cells = [header] * bool(header) + [[repr(v).replace(".", mark) for v in row] for row in rows]
    lines = title + [delimiter.join(quote + cell + quote for cell in row) for row in cells]
    path = table(newline.join(lines).encode(encoding))
    try:
        found = read_table(path, ["a", "b", "c"])
    except InputError as error:
        if "thousands" not in str(error):
            raise
        assert all(round(value, 3) == value or value != value for row in rows for value in row)
    else:
        np.testing.assert_array_equal(found, np.array(rows))


@settings(max_examples=400)
@given(st.text('0123456789,;. \t\n"#-exy', max_size=30), st.sampled_from([None, ["x", "y"]]))
def test_any_text_gives_numbers_or_an_input_error(table, text, columns):
    try:
        found = read_table(table(text), columns)
    except InputError:
        return
    assert (found.dtypes == np.float64).all()


@given(st.lists(st.tuples(st.floats(), st.floats(width=32)), max_size=20))
def test_written_floats_read_back_exactly(tmp_path, rows):
    types = {"wide": "f8", "narrow": "f4"}
    frame = pd.DataFrame(rows, columns=list(types)).astype(types)
    write_table(tmp_path / "out.csv", frame)
    found = read_table(tmp_path / "out.csv").astype(types)
    pd.testing.assert_frame_equal(found, frame, check_exact=True)


def test_written_text_is_never_a_formula(tmp_path):
    names = ["=1+1", "-a.png", "@b", " +c", 'd,"e"\nf', "größe.png"]
    write_table(tmp_path / "out.csv", pd.DataFrame({"=file": names, "shift": -(2**62) - 1}))
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        files, shifts = zip(*csv.reader(file), strict=True)
    assert files == ("'=file", "'=1+1", "'-a.png", "'@b", "' +c", 'd,"e"\nf', "größe.png")
    assert set(shifts[1:]) == {str(-(2**62) - 1)}
