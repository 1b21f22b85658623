import pytest

from pomona.data.datasets import load_directory_dataset
from pomona.data.tiling import analyze_small_boxes
from pomona.errors import InputError
from pomona.report.dataset_check import DatasetCheck
from tests.data.builders import (
    BOX,
    ROW,
    WRITERS,
    ImageSpec,
    get_boxes,
    get_locations,
    get_problems,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_images,
    write_yolo,
)


@pytest.mark.parametrize(
    ("directory", "count", "message"),
    [
        ("images", 3, ""),
        ("images", 4, "4 of 34 images have no label file"),
        ("new", 3, "3 of 3 images in new have no label file"),
        ("images/backgrounds", 12, ""),
    ],
)
def test_only_a_few_images_without_labels_are_background(tmp_path, directory, count, message):
    write_images(write_yolo(tmp_path, make_specs(30)) / directory, make_specs(count, "q"))
    if message:
        with pytest.raises(InputError, match=f"{message}.*unlabelled=background.*unlabelled=skip"):
            load_directory_dataset(str(tmp_path))
    else:
        assert load_directory_dataset(str(tmp_path)).counts["images_background"] == count


@pytest.mark.parametrize(
    ("image_stem", "label_stem"),
    [
        ("x", "1a2b3c4d-x"),
        ("x", "1a2b3c4d__x"),
        ("1a2b3c4d-x", "x"),
        ("tree (1)", "1a2b3c4d-tree_1"),
        ("row#ash", "row_ash"),
        ("a b", "a%20b"),
        ("pêche", "peche"),
        ("0276", "276"),
    ],
)
def test_renamed_label_file_is_paired(tmp_path, image_stem, label_stem):
    write_yolo(tmp_path, [ImageSpec(f"{image_stem}.png"), *make_specs(2)])
    (tmp_path / f"labels/{image_stem}.txt").rename(tmp_path / f"labels/{label_stem}.txt")
    assert get_boxes(scan_directory(tmp_path), f"{image_stem}.png") == [BOX]


@pytest.mark.parametrize(
    ("image_stem", "label_stem"),
    [("1_23", "12_3"), ("aaaaaaaa-x", "bbbbbbbb-x"), ("f01", "f001"), ("x", "y")],
)
def test_image_is_excluded_if_an_unpaired_label_file_may_belong_to_it(tmp_path, image_stem, label_stem):
    write_yolo(tmp_path, make_specs(3))
    write_file(tmp_path / f"images/{image_stem}.png", make_image("x"))
    write_file(tmp_path / f"labels/{label_stem}.txt", ROW)
    assert get_locations(scan_directory(tmp_path), "unlabelled_left_out") == [
        (f"images/{image_stem}.png", None)
    ]


def test_two_renamed_label_files_for_one_image_are_an_error(tmp_path):
    write_file(tmp_path / "x.png", make_image("x"))
    for prefix in ("aaaaaaaa", "bbbbbbbb"):
        write_file(tmp_path / f"{prefix}-x.txt", ROW)
    assert get_problems(scan_directory(tmp_path), "ambiguous_image")


@pytest.mark.parametrize("format_key", ["yolo", "coco"])
def test_mostly_empty_labels_are_not_ready_to_train_on(tmp_path, format_key):
    WRITERS[format_key](tmp_path, make_specs(4) + [ImageSpec(f"q{index}.png", []) for index in range(5)])
    scan = scan_directory(tmp_path)
    assert "5 of 9 images" in get_problems(scan, "mostly_empty")[0].message
    assert "Ready" not in DatasetCheck(scan, analyze_small_boxes(scan.used_images, 640, None)).verdict
    assert not get_problems(scan_directory(tmp_path, unlabelled="background"), "mostly_empty")
    assert len(scan_directory(tmp_path, unlabelled="skip_empty").used_images) == 4


def test_files_in_an_unknown_format_are_named(tmp_path):
    write_images(tmp_path / "images", make_specs(2, "q"))
    write_file(tmp_path / "circles.json", {"q0.png": [{"cx": 1, "cy": 2, "r": 3}]})
    write_file(tmp_path / "q1.mat", b"MATLAB")
    with pytest.raises(InputError, match=r"not understood: circles\.json, q1\.mat"):
        scan_directory(tmp_path)
    scan = scan_directory(write_yolo(tmp_path, make_specs(3)))
    assert get_locations(scan, "unknown_format") == [("circles.json", None), ("q1.mat", None)]
    assert len(scan.used_images) == 3
