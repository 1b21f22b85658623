import pytest

from tests.data.builders import (
    BOX,
    ROW,
    get_boxes,
    get_locations,
    get_problems,
    make_image,
    scan_directory,
    write_file,
)


@pytest.fixture
def scan_rows(tmp_path):
    def scan_rows(rows=ROW, files=None, **options):
        write_file(tmp_path / "a.png", make_image("a"))
        write_file(tmp_path / "a.txt", rows)
        for name, content in ({"classes.txt": "apple\n"} if files is None else files).items():
            write_file(tmp_path / name, content)
        return scan_directory(tmp_path, **options)

    return scan_rows


@pytest.mark.parametrize(
    "rows",
    [
        ROW.replace("\n", "\r\n"),
        ROW.replace("\n", "\r\r"),
        ROW.strip(),
        f"\n \n# a note\n{ROW}\n,,,,\n\x1a",
        ROW.encode("utf-8-sig"),
        ROW.encode("utf-16"),
        ROW.replace(" ", "\t"),
        ROW.replace(" ", ","),
        ROW.replace(" ", ", "),
        ROW.replace(" ", "\u3000"),
        ROW.replace(".", ","),
        ROW.replace(".", ",").replace(" ", ";"),
        '"0","0.25","0.375","0.25","0.5"',
        "0.0 2.5e-1 .375 +0.25 0.50",
        "apple 0.25 0.375 0.25 0.5",
        "0 0.125 0.125 0.375 0.3 0.2 0.625",  # a polygon
    ],
)
def test_encoding_and_delimiter_variants_produce_same_box(scan_rows, rows):
    scan = scan_rows(rows)
    assert (get_boxes(scan), scan.errors) == ([BOX], [])


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        ("0 0.5 0.5 0.2", "bad_box"),
        ("0 0.5 0.5 0.2 nan", "bad_box"),
        ("0 0.5 0.5 0.2 wide", "bad_box"),
        ("0 32 24 10 10", "bad_box"),
        ("0,0,5,0,5,0,2,0,2", "bad_box"),
        ("1 0.5 0.5 0.2 0.2", "unknown_class"),
        ("-1 0.5 0.5 0.2 0.2", "unknown_class"),
        ("0.5 0.5 0.5 0.2 0.2", "unknown_class"),
    ],
)
def test_invalid_row_is_reported_with_its_line(scan_rows, row, kind):
    scan = scan_rows(f"{ROW}\n{row}\n")
    assert [(problem.kind, problem.file, problem.line) for problem in scan.errors] == [(kind, "a.txt", 3)]
    assert (scan.counts["boxes_read"], scan.counts["boxes_left_out"]) == (2, 1)


def test_sixth_column_is_ignored_with_warning(scan_rows):
    scan = scan_rows(ROW.replace("\n", " 0.93\n"))
    assert (get_boxes(scan), get_locations(scan, "extra_column")) == ([BOX], [("a.txt", 1)])


def test_keypoints_are_not_parsed_as_polygon(scan_rows):
    scan = scan_rows(ROW.replace("\n", " 0.9 0.9\n"), {"data.yaml": "names: [apple]\nkpt_shape: [1, 2]"})
    assert get_boxes(scan) == [BOX]


@pytest.mark.parametrize(
    ("name", "content", "classes"),
    [
        ("data.yaml", "names: [no, 007]", ["no", "007"]),
        ("data.yaml", "Names:\r\n\t1: pear\r\n\t0: 苹果\r\n".encode("utf-8-sig"), ["苹果", "pear"]),
        ("Orchard.YML", "names:\n- apple\n- pear".encode("utf-16"), ["apple", "pear"]),
        ("data.yaml", "names:\xa0pe\u0302che", ["pêche"]),
        ("Classes.TXT", "green apple\r\n\r\npear\r\n", ["green apple", "pear"]),
        ("classes.txt", "0 apple\n1 pear\n", ["apple", "pear"]),
        ("obj.names", "apple\n", ["apple"]),
        ("README.txt", "Photos of 2024", ["0"]),
    ],
)
def test_class_list_variants_produce_expected_classes(scan_rows, name, content, classes):
    scan = scan_rows(files={name: content})
    assert (scan.classes, scan.errors) == (classes, [])


def test_legacy_encoding_requires_encoding_option(scan_rows):
    files = {"classes.txt": "苹果\n".encode("gbk")}
    assert "dataset.encoding=gbk" in scan_rows(files=files).errors[0].message
    assert scan_rows(files=files, encoding="gbk").classes == ["苹果"]


def test_utf16_without_bom_requires_encoding_option(scan_rows):
    rows, files = ROW.encode("utf-16-le"), {"classes.txt": "apple".encode("utf-16-le")}
    errors = scan_rows(rows, files).errors
    assert [error.file for error in errors if "dataset.encoding" in error.message] == ["classes.txt", "a.txt"]
    assert get_boxes(scan_rows(rows, files, encoding="utf-16-le")) == [BOX]


def test_contradictory_class_lists_are_an_error(scan_rows):
    scan = scan_rows(files={"data.yaml": "names: [apple, pear]", "classes.txt": "pear\napple\n"})
    assert [(problem.kind, problem.file) for problem in scan.errors] == [("class_lists", "classes.txt")]


def test_each_directory_uses_its_nearest_class_list(tmp_path):
    for directory, names in (("train", "apple\npear"), ("val", "pear\napple")):
        write_file(tmp_path / directory / "a.png", make_image(directory))
        write_file(tmp_path / directory / "a.txt", ROW)
        write_file(tmp_path / directory / "classes.txt", names)
    scan = scan_directory(tmp_path)
    assert [get_boxes(scan, f"{directory}/a.png")[0][0] for directory in ("train", "val")] == [
        "apple",
        "pear",
    ]
    assert get_problems(scan, "class_names")


def test_invalid_yaml_is_reported_with_its_line(scan_rows):
    assert get_locations(scan_rows(files={"data.yaml": "nc: 1\nnames: a: b\n"}), "class_lists") == [
        ("data.yaml", 2)
    ]
