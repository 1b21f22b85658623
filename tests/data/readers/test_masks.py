import numpy as np
import pytest
from PIL import Image

from tests.data.builders import (
    BOX,
    get_boxes,
    get_locations,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_images,
    write_yolo,
)

BOXES = [("0", 8, 6, 24, 30), ("0", 24, 6, 40, 20)]


def make_mask(values=(0, 1, 2), dtype=np.uint8):
    """Two objects that touch, the first of which is split by an occlusion."""
    indices = np.zeros((48, 64), int)
    indices[6:30, 8:24], indices[10:12], indices[6:20, 24:40] = 1, 0, 2
    return Image.fromarray(np.array(values, dtype)[indices])


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("masks/a.png", make_mask()),
        ("PedMasks/a_mask.png", make_mask((0, 300, 4000), np.uint16)),
        ("a_mask.png", make_mask([(0, 0, 0), (0, 0, 9), (9, 0, 0)])),
        ("annotations/a.png", make_mask((255, 1, 2)).convert("RGB")),
        ("masks/A.PNG", make_mask().convert("P")),
        ("masks/a.png", make_mask().resize((32, 24), Image.Resampling.NEAREST)),
    ],
)
def test_each_value_is_one_box(scan_labels, name, mask):
    scan = scan_labels(name, mask)
    assert (scan.format, get_boxes(scan), scan.errors) == ("masks", BOXES, [])


def test_minneapple_layout_excludes_the_test_images_without_masks(tmp_path):
    write_images(tmp_path / "detection/train/images", make_specs(4))
    write_images(tmp_path / "detection/test/images", make_specs(2, "q"))
    write_file(tmp_path / "classes.txt", "apple")
    for spec in make_specs(4):
        write_file(tmp_path / "detection/train/masks" / spec.name, make_mask())
    scan = scan_directory(tmp_path)
    assert (len(scan.images), len(scan.used_images), scan.classes) == (6, 4, ["apple"])
    assert scan.blocking_problems == []


def test_binary_mask_of_several_objects_is_an_error(scan_labels):
    assert get_locations(scan_labels("masks/a.png", make_mask((0, 255, 0))), "semantic_masks") == [
        ("masks/a.png", None)
    ]


def test_mask_of_another_aspect_ratio_is_an_error(scan_labels):
    assert scan_labels("masks/a.png", make_mask().crop((0, 0, 48, 48))).errors[0].kind == "wrong_frame"


def test_masks_beside_other_labels_are_read_only_on_request(tmp_path):
    write_yolo(tmp_path, make_specs(1))
    write_file(tmp_path / "masks/p0.png", make_mask())
    assert get_boxes(scan_directory(tmp_path), "images/p0.png") == [BOX]
    assert [box[1:] for box in get_boxes(scan_directory(tmp_path, format="masks"))] == [
        box[1:] for box in BOXES
    ]


def test_corrupt_mask_is_an_error(scan_labels):
    assert get_locations(scan_labels("masks/a.png", b"x"), "bad_file") == [("masks/a.png", None)]


def test_photos_in_a_directory_named_masks_are_not_labels(tmp_path):
    write_file(tmp_path / "other.png", make_image("other"))
    assert len(scan_directory(write_yolo(tmp_path / "masks", make_specs(3)).parent).images) == 4


def test_one_binary_mask_with_two_regions_among_single_objects_is_an_error(tmp_path):
    write_images(tmp_path / "images", specs := make_specs(6))
    for index, spec in enumerate(specs):
        mask = np.zeros((48, 64), np.uint8)
        mask[5:15, 5:15], mask[30:40, 30:40] = 255, 255 * (index == 0)
        write_file(tmp_path / "masks" / spec.name, Image.fromarray(mask))
    assert get_locations(scan_directory(tmp_path), "semantic_masks") == [(f"masks/{specs[0].name}", None)]


def test_mask_beside_other_labels_is_not_background(tmp_path, scan_labels):
    write_file(tmp_path / "a_mask.png", make_image("mask"))
    scan = scan_labels("a.txt", "0 0.5 0.5 0.2 0.2")
    assert [image.name for image in scan.used_images] == ["a.png"]
