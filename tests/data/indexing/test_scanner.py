import os
import pickle

import numpy as np

from pomona.data import cache
from pomona.data.datasets import load_directory_dataset
from pomona.data.indexing import metadata, scanner
from tests.data.builders import (
    ROW,
    make_image,
    make_specs,
    write_file,
    write_yolo,
)


def test_edit_with_same_size_and_mtime_invalidates_cache(tmp_path):
    label = write_file(write_yolo(tmp_path, make_specs(3)) / "labels/p0.txt", ROW)
    before, status = load_directory_dataset(str(tmp_path)), label.stat()
    write_file(label, ROW.replace("0.375", "0.625"))
    os.utime(label, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = load_directory_dataset(str(tmp_path))
    assert (before.images[0].boxes[0, 1], after.images[0].boxes[0, 1]) == (6, 18)
    assert before.digest != after.digest


def test_second_load_decodes_only_changed_images(tmp_path, monkeypatch):
    first = load_directory_dataset(str(write_yolo(tmp_path, make_specs(6))))
    opened, read_image_bytes = [], metadata.read_image_bytes
    monkeypatch.setattr(
        metadata, "read_image_bytes", lambda path: opened.append(path.name) or read_image_bytes(path)
    )
    second = pickle.loads(pickle.dumps(load_directory_dataset(str(tmp_path))))
    assert (second.digest, second.notes, opened) == (first.digest, first.notes, [])
    assert [(image.group_id, image.tags) for image in second.images] == [
        (image.group_id, image.tags) for image in first.images
    ]
    write_file(tmp_path / "images/p2.png", make_image("new"))
    assert (load_directory_dataset(str(tmp_path)).digest != first.digest, opened) == (True, ["p2.png"])


def test_cache_entry_from_another_release_is_ignored(tmp_path, monkeypatch):
    root = str(write_yolo(tmp_path, make_specs(3)))
    stale_content = {"format": "yolo", "classes": ["stale"], "boxes_read": 0, "images": [], "problems": []}
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_hash_data_package", lambda: "another release")
        patch.setattr(scanner, "_serialize_dataset", lambda dataset: (stale_content, np.empty((0, 6))))
        expected = load_directory_dataset(root)
    assert load_directory_dataset(root).digest == expected.digest
