from dataclasses import replace
from pathlib import Path

import numpy as np

from pomona.data.index import DatasetIndex, ImageRecord, decode_coco, encode_coco, encode_yolo

BOXES = np.array([[8, 6, 24, 30], [0, 0, 64, 48]], float)
RECORD = ImageRecord(
    "a/b.png", 64, 48, "0f", BOXES, np.array([1, 0]), np.array([False, True]), "val", "b", {"light": "sun"}
)
DATASET = DatasetIndex(Path("root"), ["apple", "pear"], [RECORD])


def test_digest_matches_recorded_values():
    """Stored runs and sweeps refer to their data by these digests."""
    assert DATASET.digest[:16] == "8cee208324a492a6"
    assert replace(DATASET, tile_size=64).digest[:16] == "e84e2bb3b67bbd3f"


def test_digest_ignores_root_names_and_tags():
    renamed = replace(RECORD, name="c.png", tags={})
    assert replace(DATASET, root=Path("other"), images=[renamed]).digest == DATASET.digest


def test_coco_round_trip_preserves_records():
    document = encode_coco([RECORD], DATASET.classes)
    (decoded,), classes = decode_coco(document)
    assert document["images"][0]["photo"] == RECORD.group_id
    assert classes == DATASET.classes
    np.testing.assert_equal(vars(decoded), vars(RECORD) | {"digest": ""})


def test_yolo_rows_hold_normalized_centers_and_sizes():
    assert encode_yolo(BOXES[:1], [1], 64, 48) == "1 0.25000000 0.37500000 0.25000000 0.50000000\n"
