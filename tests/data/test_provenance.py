from dataclasses import replace

import numpy as np
import pytest

from pomona.data.datasets import load_directory_dataset
from pomona.data.index import ImageRecord
from pomona.data.provenance import find_seen_images, locate_stored_images, write_source_record
from pomona.errors import InputError
from tests.data.builders import write_yolo_image
from tests.data.footage import ALTERATIONS, make_pan, make_texture


def load_images(root, images):
    for name, image in images.items():
        write_yolo_image(root, f"{name}.jpg", image)
    return load_directory_dataset(str(root))


def make_record(name, left):
    boxes = np.array([[left, 0, 50, 50]] if left else [], float).reshape(-1, 4)
    return ImageRecord(name, 64, 64, name, boxes, np.zeros(len(boxes), int), np.zeros(len(boxes), bool))


def test_record_recognizes_copies_and_frames_of_train_and_val(tmp_path):
    frames, record = make_pan("clip", 2, 40), tmp_path / "sources.npz"
    seen = {"train/a": frames[0], "train/b": make_texture("b"), "val/c": make_texture("c")}
    old = load_images(tmp_path / "old", seen | {"test/d": make_texture("d")})
    write_source_record(record, old)
    assert find_seen_images(record, old, old.get_split("test")) == []
    images = {"frame": frames[1], "same": seen["train/b"], "rotated": ALTERATIONS["rotation"](seen["val/c"])}
    new = load_images(tmp_path / "new", images | {"tested": make_texture("d"), "other": make_texture("e")})
    expected = {f"images/{name}.jpg" for name in images}
    assert {image.name for image in find_seen_images(record, new, new.images)} == expected

    write_source_record(tmp_path / "next.npz", replace(new, images=[]), inherited=[record])
    assert {image.name for image in find_seen_images(tmp_path / "next.npz", new, new.images)} == expected
    record.write_bytes(record.read_bytes()[:500])
    with pytest.raises(InputError, match="truncated"):
        find_seen_images(record, new, new.images)


def test_stored_images_are_located_after_moves_renames_and_label_edits():
    stored = {"moved.jpg": 1, "renamed.jpg": 2, "edited.jpg": 3, "empty.jpg": 0, "deleted.jpg": 0}
    current = {
        "x/moved.jpg": 1,
        "new.jpg": 2,
        "renamed.jpg": 7,
        "edited.jpg": 9,
        "x/empty.jpg": 0,
        "sky.jpg": 0,
    }
    images = locate_stored_images(
        *([make_record(*item) for item in side.items()] for side in (stored, current))
    )
    assert [image.name for image in images] == ["x/moved.jpg", "new.jpg", "edited.jpg", "x/empty.jpg"]
