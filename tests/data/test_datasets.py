import pytest

from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    ROW,
    ImageSpec,
    encode_image,
    make_image,
    make_specs,
    write_file,
    write_images,
    write_yolo,
)


@pytest.mark.parametrize(
    ("write_dataset", "message"),
    [
        (lambda root: None, "There is no directory"),
        (lambda root: root.mkdir(), "0 images and no labels"),
        (lambda root: write_images(root, make_specs(3)), "3 images and no labels"),
        (lambda root: write_file(root / "a.txt", ROW), "none can be used"),
        (lambda root: write_yolo(root, [ImageSpec("a.png", [])]), "none can be used"),
        (lambda root: write_yolo(root, make_specs(2)), "three source images"),
    ],
)
def test_untrainable_dataset_is_rejected(tmp_path, write_dataset, message):
    write_dataset(tmp_path / "set")
    with pytest.raises(InputError, match=message):
        load_directory_dataset(str(tmp_path / "set"))


def test_mostly_unlabelled_dataset_requires_explicit_policy(tmp_path):
    write_yolo(tmp_path, make_specs(4))
    write_images(tmp_path / "images", make_specs(2, "unlabelled"))
    assert load_directory_dataset(str(tmp_path)).counts["images_background"] == 2
    write_images(tmp_path / "images", make_specs(5, "unlabelled"))
    with pytest.raises(InputError, match=r"5 of 9 images .*dataset\.unlabelled=background"):
        load_directory_dataset(str(tmp_path))
    assert len(load_directory_dataset(str(tmp_path), unlabelled="background").images) == 9
    assert len(load_directory_dataset(str(tmp_path), unlabelled="skip").images) == 4


def test_masks_are_not_used_as_background(tmp_path):
    write_yolo(tmp_path, make_specs(3))
    for index in range(3):
        write_file(tmp_path / f"masks/p{index}.png", make_image(index))
    assert [image.name for image in load_directory_dataset(str(tmp_path)).images] == [
        f"images/p{n}.png" for n in range(3)
    ]


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", encode_image(make_image(1), "JPEG")[:-300], encode_image(make_image(1))[:-300]],
)
def test_invalid_files_block_training_unless_skip_bad(tmp_path, content):
    write_yolo(tmp_path, make_specs(5))
    write_file(tmp_path / "images/p0.png", content)
    write_file(tmp_path / "labels/p1.txt", f"{ROW}0 1\n")
    with pytest.raises(InputError, match=r"(?s)images/p0\.png.*labels/p1\.txt:2.*skip_bad"):
        load_directory_dataset(str(tmp_path))
    counts = load_directory_dataset(str(tmp_path), skip_bad=True).counts
    assert (counts["images_used"], counts["images_left_out"]) == (3, 2)
    assert (counts["boxes_used"], counts["boxes_left_out"]) == (3, 3)


def test_unsupported_image_is_counted_as_excluded(tmp_path):
    write_file(write_yolo(tmp_path, make_specs(3)) / "images/a.HEIC", b"")
    assert load_directory_dataset(str(tmp_path)).counts["images_left_out"] == 1
