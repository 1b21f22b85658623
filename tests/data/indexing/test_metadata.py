import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from pomona.data.cache import read_image
from pomona.data.datasets import load_directory_dataset
from pomona.data.indexing.metadata import _count_overlapping_boxes
from tests.data.builders import (
    ImageSpec,
    encode_image,
    encode_with_orientation,
    get_locations,
    get_splits,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_images,
    write_voc,
    write_yolo,
    write_yolo_image,
)

EXPECTED_SPLITS = {"p0.png": "train", "p1.png": "train", "p2.png": "val", "p3.png": "test"}


def scan_image(root, content):
    write_yolo_image(root, "a.jpg", content)
    return scan_directory(root).images[0]


@pytest.mark.parametrize(
    "files",
    [
        {
            "train.txt": "./images/p0.png\nimages/p1.png",
            "val.txt": "D:\\x\\P2.PNG\r\n",
            "test.txt": "/a/p3.png 1,2",
        },
        {"train_list.txt": "p0\np1", "val_list.txt": "p2", "test_list.txt": "p3"},
        {
            "ImageSets/Main/trainval.txt": "p0\np1\np2",
            "ImageSets/Main/val.txt": "p2",
            "ImageSets/Main/test.txt": "p3",
            "ImageSets/Main/apple_test.txt": "p0 -1",
        },
        {
            "data.yaml": "path: /x\nnames: [apple]\ntrain: [a.txt,b.txt]\nval: C:\\x\\c.txt\ntest: ../d.txt",
            **{f"{name}.txt": f"images/p{index}.png" for index, name in enumerate("abcd")},
        },
    ],
)
def test_list_files_define_splits(tmp_path, files):
    write_yolo(tmp_path, make_specs(4))
    for name, content in files.items():
        write_file(tmp_path / name, content)
    scan = scan_directory(tmp_path)
    assert (get_splits(scan), scan.problems) == (EXPECTED_SPLITS, [])


@pytest.mark.parametrize(
    ("directories", "description"),
    [
        (("Train", "Validation", "TEST"), ""),
        (("训练集", "验证集", "测试集"), ""),
        (("pear_train", "pear_val", "pear_test"), ""),
        (("a", "b", "c"), "train: /home/li/set/images/a\nval: images\\b\\\ntest: ../images/c"),
    ],
)
def test_directory_names_define_splits(tmp_path, directories, description):
    directory = dict(zip(("train", "val", "test"), directories, strict=True))
    write_yolo(tmp_path, [ImageSpec(f"{directory[split]}/{name}") for name, split in EXPECTED_SPLITS.items()])
    write_file(tmp_path / "data.yaml", f"names: [apple]\n{description}")
    scan = scan_directory(tmp_path)
    assert (get_splits(scan), scan.problems) == (EXPECTED_SPLITS, [])


def test_labelled_image_inherits_split_of_unlabelled_duplicate(tmp_path):
    write_voc(tmp_path, make_specs(4))
    for name, split in EXPECTED_SPLITS.items():
        write_file(tmp_path / "images" / split / name, (tmp_path / "JPEGImages" / name).read_bytes())
    dataset = load_directory_dataset(str(tmp_path))
    assert {image.name: image.split for image in dataset.images} == {
        f"JPEGImages/{name}": split for name, split in EXPECTED_SPLITS.items()
    }


def test_unlisted_image_is_excluded_and_counted(tmp_path):
    write_yolo(tmp_path, make_specs(5))
    write_file(tmp_path / "train.txt", "p0\np1\np2\np3\ngone")
    scan = scan_directory(tmp_path)
    assert (get_locations(scan, "in_no_split"), get_locations(scan, "missing_image")) == (
        [("images/p4.png", None)],
        [("train.txt", 5)],
    )
    assert (scan.counts["images_left_out"], scan.counts["boxes_left_out"]) == (1, 1)


def test_list_file_is_not_read_as_labels_of_image_with_same_stem(tmp_path):
    write_yolo(tmp_path, make_specs(4))
    write_images(tmp_path, [ImageSpec("test.jpg"), ImageSpec("classes.jpg")])
    for name, content in {"train": "p0\np1", "val": "p2", "test": "p3", "classes": "apple"}.items():
        write_file(tmp_path / f"{name}.txt", content)
    scan = scan_directory(tmp_path)
    assert (get_splits(scan).items() >= EXPECTED_SPLITS.items(), scan.errors) == (True, [])


def test_unselected_label_files_are_not_read_as_lists(tmp_path):
    specs = [ImageSpec(name) for name in ("0.png", "train_1.png", "train_2.png", "test_1.png")]
    scan = scan_directory(write_voc(write_yolo(tmp_path, specs), specs), format="voc")
    assert (scan.generated_splits, get_locations(scan, "missing_image")) == (["val", "test"], [])


def test_voc_lists_apply_to_their_year_directory(tmp_path):
    for year, split in (("VOC2007", "val"), ("VOC2012", "train")):
        write_voc(tmp_path / year, [ImageSpec("1.png")])
        write_file(tmp_path / year / "JPEGImages/1.png", make_image(year))
        write_file(tmp_path / year / f"ImageSets/Main/{split}.txt", "1")
    assert [image.split for image in scan_directory(tmp_path).images] == ["val", "train"]


def test_derived_tags_bin_count_brightness_and_overlap(tmp_path):
    disjoint = [("apple", x, 0, x + 4, 4) for x in range(0, 55, 5)]
    write_yolo(
        tmp_path,
        [ImageSpec("a.png", disjoint), ImageSpec("b.png", [("apple", 0, 0, 9, 9), ("apple", 4, 4, 12, 12)])],
    )
    write_file(tmp_path / "images/a.png", Image.new("L", (64, 48), 30))
    write_file(tmp_path / "images/b.png", Image.new("L", (64, 48), 200))
    assert [image.tags for image in scan_directory(tmp_path).images] == [
        {"folder": ".", "count": "11-30", "brightness": "dark", "overlap": "none"},
        {"folder": ".", "count": "2-10", "brightness": "bright", "overlap": "heavy"},
    ]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(tmp_path, image_format, orientation):
    content = encode_with_orientation(make_image("a"), orientation, image_format)
    image = scan_image(tmp_path, content)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert (image.width, image.height) == expected.size
    assert np.abs(read_image(tmp_path, image, 64) - np.array(expected, float)).mean() < 2


@pytest.mark.parametrize(
    ("image", "image_format", "color"),
    [
        (Image.new("L", (64, 48), 90), "JPEG", (90, 90, 90)),
        (Image.new("RGB", (64, 48), (200, 40, 90)).convert("CMYK"), "JPEG", (200, 40, 90)),
        (Image.new("RGB", (64, 48), (200, 40, 90)).convert("CMYK"), "TIFF", (200, 40, 90)),
        (Image.new("I;16", (64, 48), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("I;16", (64, 48), 90 * 257), "TIFF", (90, 90, 90)),
        (Image.new("RGBA", (64, 48), (200, 40, 90, 255)), "PNG", (200, 40, 90)),
        (Image.new("RGB", (64, 48), (204, 51, 102)).convert("P"), "BMP", (204, 51, 102)),
    ],
)
def test_every_color_mode_decodes_to_rgb(tmp_path, image, image_format, color):
    record = scan_image(tmp_path, encode_image(image, image_format))
    pixels = read_image(tmp_path, record, 32)
    assert (pixels.shape, pixels.dtype) == ((24, 32, 3), np.uint8)
    assert np.abs(pixels - np.array(color)).max() <= 3


@pytest.mark.parametrize(("box_count", "max_size"), [(0, 9), (100, 80), (700, 5), (700, 30), (700, 400)])
def test_overlapping_box_count_matches_all_pairs(box_count, max_size):
    rng = np.random.default_rng(max_size)
    corners = rng.uniform(0, 1000, (box_count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, max_size, (box_count, 2))])
    sides = np.minimum(boxes[:, None, 2:], boxes[:, 2:]) - np.maximum(boxes[:, None, :2], boxes[:, :2])
    areas = (boxes[:, 2:] - corners).prod(axis=1)
    overlaps = sides.clip(0).prod(axis=2) > 0.1 * np.minimum(areas[:, None], areas)
    assert _count_overlapping_boxes(boxes) == (overlaps.sum(axis=1) > 1).sum()
