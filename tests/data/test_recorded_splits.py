"""Recorded split assignments. Published results depend on them, so they must not change."""

import pytest
from PIL import Image, ImageOps

from tests.data.builders import (
    ROW,
    ImageSpec,
    encode_image,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_yolo,
    write_yolo_image,
    write_yolo_tiles,
)

# One letter per image, in name order: "." is train, "v" is val and "T" is test.
RECORDED_SPLITS = [
    ({}, "TT............TTTTTT......vvvv.T............T....vvTT...."),
    ({"split_seed": 1}, "....................TTTTTT....v.vTT.TT.v......T......vv.."),
    ({"split": (0.5, 0.25, 0.25)}, "TT............TTTTTTvvvvvvvvvv.T.T.T.v......T...vvvTT...."),
    ({"group": "^(p\\d|DSC_[01])"}, "TT.............TT.T...vTT.vvvv..............T......TT..TT"),
]
RECORDED_GROUPS = {
    "7": 2,
    "DSC_0": 6,
    "DSC_1": 6,
    "DSC_2": 6,
    "DSC_3": 6,
    "c": 4,
    "x": 2,
    "a": 2,
    "photos/b.png": 2,
    "pictures/b.png": 2,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Single and background images, tiles, duplicates, and copies that are related by name alone."""
    root = tmp_path_factory.mktemp("recorded")
    backgrounds = [ImageSpec(f"sky{index}.png", []) for index in range(5)]
    augmented = ["x.png", "x_flip.png", *(f"7_jpg.rf.{digit * 32}.png" for digit in "ab")]
    write_yolo(root, [*make_specs(14), *backgrounds, *map(ImageSpec, augmented)])
    for index in range(4):
        write_yolo_tiles(root, f"DSC_{index}")
    original = make_image("original", (160, 120), cells=(20, 15))
    copies = {"m": original, "c": original, "k": ImageOps.mirror(original), "e": original.resize((200, 150))}
    for stem, image in copies.items():
        write_yolo_image(root, f"{stem}.png", image)
    # Three groups claim the id "a", so two of them take the name of their representative image.
    for directory in ("imgs", "photos", "pictures"):
        for stem, image in {"a": make_image(directory), "b": ImageOps.flip(make_image(directory))}.items():
            write_file(root / directory / f"{stem}.png", image)
            write_file(root / directory / f"{stem}.txt", ROW)
    for path in root.rglob("*.png"):  # the bytes set the split, and those of a PNG depend on the encoder
        path.write_bytes(encode_image(Image.open(path), "BMP"))
    return root


@pytest.mark.parametrize(("options", "expected"), RECORDED_SPLITS)
def test_splits_match_recorded_assignments(root, options, expected):
    letters = {"train": ".", "val": "v", "test": "T"}
    assert "".join(letters[image.split] for image in scan_directory(root, **options).images) == expected


def test_group_ids_match_recorded_values(root):
    group_ids = [image.group_id for image in scan_directory(root).images]
    assert {name: group_ids.count(name) for name in group_ids if group_ids.count(name) > 1} == RECORDED_GROUPS
