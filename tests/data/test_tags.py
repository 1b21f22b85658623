import pytest

from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    ImageSpec,
    get_locations,
    get_splits,
    make_specs,
    scan_directory,
    write_file,
    write_yolo,
)

CSV = "file,variety,tree height\n007.png,Morris,2\nb.c.png,红富士,3\n"


TAGS = [("Morris", "2"), ("红富士", "3")]


@pytest.fixture
def tagged_root(tmp_path):
    rows = "".join(f"p{n}.png,{['Morris', 'Red Fuji', 'Gala'][n % 3]},{n}\n" for n in range(30))
    write_file(tmp_path / "tags.csv", f"file,variety,row\n{rows}")
    return write_yolo(tmp_path, make_specs(30))


def scan_tags(root, content, **options):
    write_file(root / "Tags.CSV", content)
    return scan_directory(write_yolo(root, [ImageSpec("007.png"), ImageSpec("b.c.png")]), **options)


@pytest.mark.parametrize(
    "content",
    [
        CSV.replace("\n", "\r\n").encode("utf-8-sig"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";"),
        "sep=;\n" + CSV.replace(",", ";"),
        CSV.replace(",", " , "),
        CSV.replace("\n", ",,\n\n,,,\n"),
        "Orchard survey,,\nMade by Li, 2024\n\n" + CSV,
        CSV.replace("file,variety,tree height", '"File Name","VARIETY","Tree Height"'),
        CSV.replace("007.png", "7").replace(".png", ""),
        CSV.replace("007.png", "D:\\set\\images\\007.PNG"),
        ",variety,file,tree height\n0,Morris,007.png,2\n1,红富士,b.c.png,3\n",
    ],
)
def test_spreadsheet_variants_produce_same_tags(tmp_path, content):
    scan = scan_tags(tmp_path, content)
    assert [(image.tags["variety"], image.tags["tree_height"]) for image in scan.images] == TAGS
    assert not scan.errors + get_locations(scan, "tags")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (CSV.partition("\n")[2], 1),
        (CSV + "007.png,Gala,2\n", 4),
        (CSV.replace(",3", ",3,5"), 3),
        ("", None),
        (CSV.replace(",2", ",1.1").replace(",3", ",1.10"), 3),
    ],
)
def test_ambiguous_tags_are_an_error(tmp_path, content, line):
    assert get_locations(scan_tags(tmp_path, content), "bad_tags") == [("Tags.CSV", line)]


def test_unmatched_rows_and_images_are_reported(tmp_path):
    scan = scan_tags(tmp_path, CSV.replace("007", "008"))
    assert get_locations(scan, "tags") == [("Tags.CSV", 2), ("images/007.png", None)]


def test_repeated_file_name_requires_its_directory(tmp_path):
    write_yolo(tmp_path, [ImageSpec("north/a.png"), ImageSpec("south/a.png")])
    write_file(tmp_path / "tags.csv", "file,variety\na.png,x\n")
    assert get_locations(scan_directory(tmp_path), "bad_tags") == [("tags.csv", 2)]
    write_file(tmp_path / "tags.csv", "file,variety\nnorth/a.png,x\nsouth/a.png,y\n")
    assert [(image.tags["folder"], image.tags["variety"]) for image in scan_directory(tmp_path).images] == [
        ("north", "x"),
        ("south", "y"),
    ]


def test_tiles_inherit_source_image_tags_from_external_file(tmp_path):
    root = write_yolo(tmp_path / "set", make_specs(2, "a_") + make_specs(1, "b_"))
    tags = write_file(tmp_path / "custom.csv", "photo,variety\na_1.png,tile\na.jpg,x\nb,X\n")
    scan = scan_directory(root, tags=str(tags), group="(.)_")
    assert [image.tags["variety"] for image in scan.images] == ["x", "tile", "x"]


@pytest.mark.parametrize(
    ("where", "count"),
    [
        ("variety=morris", 10),
        ("Variety = red_fuji", 10),
        ("variety=morris|gala", 20),
        ("variety!=gala & row<6", 4),
        ("variety=red fuji,row>=27", 1),
        ("row=3.0|4", 2),
        ("count>0 and row<=9", 10),
    ],
)
def test_filter_selects_images_without_changing_splits(tagged_root, where, count):
    unfiltered, scan = get_splits(scan_directory(tagged_root)), scan_directory(tagged_root, where=where)
    assert len(scan.used_images) == count
    assert all(image.split == unfiltered[image.name.removeprefix("images/")] for image in scan.used_images)
    assert (scan.counts["boxes_used"], scan.counts["boxes_left_out"]) == (count, 30 - count)


def test_test_where_holds_out_matching_images(tagged_root):
    dataset = load_directory_dataset(str(tagged_root), test_where="variety=gala")
    assert all((image.tags["variety"] == "Gala") == (image.split == "test") for image in dataset.images)
    assert len(dataset.images) == 30


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("varety=morris", "Did you mean variety"),
        ("variety=moris", "Did you mean morris"),
        ("morris", "tag=value"),
        ("variety>2", "not a number"),
        ("row>99", "matches no image"),
        ("row=1", "split has no boxes"),
    ],
)
def test_invalid_filter_is_rejected(tagged_root, where, message):
    with pytest.raises(InputError, match=message):
        load_directory_dataset(str(tagged_root), where=where)
