"""A table gives the clean file's result, or a message that names the option to pass."""

import numpy as np
import pytest

from diffsamp.cli import main
from diffsamp.training import from_array, read_data

CLEAN = "length,price,species\n7.76,1200.5,iris\n4.9,-3,rose\n5,15300.25,iris\n"
NUMBERS = [[7.76, 1200.5], [4.9, -3], [5, 15300.25]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SPECTRA = [[0.1, 0.5, 0.3], [0.2, 0.4, 0.9], [0.7, 0.6, 0.8]]
SPECTRA_ROWS = "0.1,0.5,0.3\n0.2,0.4,0.9\n0.7,0.6,0.8\n"
YEARS = [[1900.5, 2100.2, 2010], [2200.5, 1800.1, 2030.7], [2000, 2000.3, 1990]]


@pytest.fixture
def read(tmp_path):
    def reading(text, labels=None, **options):
        (tmp_path / "a.csv").write_bytes(text.encode())
        return read_data(tmp_path / "a.csv", labels, **options).description

    return reading


@pytest.mark.parametrize(
    "text",
    [
        GERMAN,
        GERMAN.replace("1200,5", "1.200,5").replace("15300", "15\u00a0300"),
        "sep=;\n" + GERMAN,
        "Flowers, as measured\n" + GERMAN,
        CLEAN.replace("1200.5", '"1,200.5"').replace("-3", "−3"),
        CLEAN.replace("7.76", '"7,76"')
        .replace("1200.5", '"1200,5"')
        .replace("4.9", '"4,9"')
        .replace("15300.25", '"15300,25"'),
        CLEAN.replace(",", "|"),
        CLEAN.replace("\n", "\r"),
        "Flowers\n" + CLEAN,
        "Flowers,,\n,,\n" + CLEAN,
        "Size,Trade,Kind\n" + CLEAN,
        "# Exported: 2024-01-05; by hand, twice\n#rows: 3\n" + CLEAN,
        "# " + CLEAN,
        CLEAN.replace("4.9", "# the second day\n4.9"),
        CLEAN.replace("species", "SPECIES"),
        CLEAN.replace("species", "species,notes"),
        CLEAN.replace("\n", ",checked\n"),
    ],
)
def test_an_untidy_table_gives_the_clean_result(read, text):
    assert (
        read(text, "species")
        == from_array(NUMBERS, ["iris", "rose", "iris"], ["length", "price"]).description
    )


@pytest.mark.parametrize(
    ("text", "cause", "options", "expected"),
    [
        ("400,450,500\n" + SPECTRA_ROWS, "line 1 .* --header", {"header": True}, SPECTRA),
        ("400,450,500\n" + SPECTRA_ROWS, "--no-header", {"header": False}, [[400, 450, 500], *SPECTRA]),
        (
            "2019,2020,2021\n" + "\n".join(str(row)[1:-1] for row in YEARS),
            "--header",
            {"header": True},
            YEARS,
        ),
        ("time,450,500\n" + SPECTRA_ROWS, "'time' .* --header", {"header": True}, SPECTRA),
        ("0,1,2\n1,0,2\n2,1,0\n", "--no-header", {"header": False}, [[0, 1, 2], [1, 0, 2], [2, 1, 0]]),
        ("Spectra\n" + SPECTRA_ROWS, "title, .* --no-header", {"header": False}, SPECTRA),
        ("7,76\n4,9\n5\n", "line 1: '7,76' .* --decimal", {"decimal": ","}, [7.76, 4.9, 5]),
        ("length\n7,76\n-4,9\n", "--decimal ','", {"decimal": ","}, [7.76, -4.9]),
        ("7,76\n4,9\n", "--decimal '.'", {"decimal": "."}, [[7, 76], [4, 9]]),
        ("x;y\n1.234;2\n3;4\n", "1.234 or 1234; .* --decimal", {"decimal": ","}, [[1234, 2], [3, 4]]),
        ("x\ty\n4.000\t2\n3\t4\n", "--decimal", {"decimal": "."}, [[4, 2], [3, 4]]),
        ("about 7\n4\n5\n", "line 1.* --header", {"header": True}, [4, 5]),
        (SPECTRA_ROWS.replace(",", "  "), "--delimiter ' '", {"delimiter": " "}, SPECTRA),
        ("Site,north\nx,y\n1.5,2\n3,4\n", "line 2.* --skip-lines", {"skip_lines": 1}, [[1.5, 2], [3, 4]]),
        ("x,y\n1,2\n3,5\n4,1\n8,8\n", "line 5 .* --totals", {"totals": True}, [[1, 2], [3, 5], [4, 1]]),
        ("x,name\n1,Ann\n2,Bo\n", "'name'.* --ignore", {"ignore": ["name"]}, [1, 2]),
    ],
)
def test_an_ambiguous_table_names_the_option_that_settles_it(read, text, cause, options, expected):
    with pytest.raises(ValueError, match=cause):
        read(text)
    assert read(text, **options).model_copy(update={"columns": ()}) == from_array(expected).description


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ("01 1 01", ("01", "1")),
        ("10 2 10", ("2", "10")),
        ("10.0 2.0 10.0", ("2", "10")),
        ("é e\u0301 NA", ("NA", "é")),
    ],
)
def test_labels_keep_their_spelling(read, labels, classes):
    rows = "".join(f"{index},{label}\n" for index, label in enumerate(labels.split()))
    assert read("x,kind\n" + rows, "kind").classes == classes


def test_accents_are_one_class_outside_tables_too():
    assert from_array([1, 2], ["é", "e\u0301"]).description.classes == ("é",)


@pytest.mark.parametrize(("first", "second"), [("cat", "Cat"), ("cat", "cat."), ("1", "1.0")])
def test_labels_that_look_alike_are_queried(read, first, second):
    text = f"x,kind\n1,{first}\n2,{second}\n"
    with pytest.raises(ValueError, match=r"line 3: .* --exact-labels"):
        read(text, "kind")
    assert len(read(text, "kind", exact_labels=True).classes) == 2


def test_labels_are_found_in_the_header_that_pandas_numbers(read):
    assert read(CLEAN.replace("length,price,species", "0,1,2"), "2").columns == ("0", "1")


def test_labels_are_found_by_number_without_a_header(read):
    assert read(CLEAN.partition("\n")[2], "3") == from_array(NUMBERS, ["iris", "rose", "iris"]).description


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('x,kind\n1,"a\nb"\n?,c\n3,d\n', "line 4, column 'x'"),
        ("x,kind\n#N/A,a\n2,b\n3,a\n", "line 2, column 'x'"),
        ("x,kind\n1\x002,a\n2,b\n", "NUL"),
        ('x,kind\n1,"a\n2,b\n', "stray quote"),
        ("x;kind\n1,5;a\n2.5;b\n", "one decimal mark"),
        ("x,kind\n1,a\n2,5,b\n3,a\n", "line 3 has 3 cells"),
    ],
)
def test_damage_is_named(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text, "kind")


def test_the_command_takes_the_options(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("id;400;450\na;1,234;2\nb;3;4\n")
    np.save("a.npy", SPECTRA)
    options = ["--header", "--decimal", ",", "--ignore", "id", "--steps", "1"]
    assert main(["train", "a.csv", *options]) == 0
    assert "2 vectors of 2 ('400', '450')" in capsys.readouterr().err
    assert main(["train", "a.npy", *options]) == 1
    assert "header applies to a table" in capsys.readouterr().err
