import json

import numpy as np
import pytest

from pomona.errors import InputError
from pomona.runs.external import read_coco_results, read_id_map
from tests.simulated import create_dataset, simulate_detections

DATASET = create_dataset(12)
IMAGES = DATASET.get_split("test")


def encode_detections(detections):
    return [row for image_id, image in enumerate(detections, 1) for row in image.to_coco(image_id)]


RESULTS = encode_detections(simulate_detections(IMAGES, 2, 0.9, np.random.default_rng(0)))


def transform_results(**transforms):
    """Return RESULTS with each key of `transforms` set to its function of the row."""
    return [row | {key: transform(row) for key, transform in transforms.items()} for row in RESULTS]


def load_results(tmp_path, rows, id_map=None, images=IMAGES, max_detections=300, encoding="utf-8"):
    """Write `rows` to a file, and return what read_coco_results reads from it, as COCO results."""
    path = tmp_path / "results.json"
    path.write_text(json.dumps(rows), encoding=encoding)
    return encode_detections(read_coco_results(path, images, DATASET.classes, id_map, max_detections))


@pytest.mark.parametrize(
    "transforms",
    [
        {
            "image_id": lambda row: f"test_{row['image_id'] - 1}",
            "category_id": lambda row: row["category_id"] - 1,
        },
        {"file_name": lambda row: f"C:\\data\\TEST_{row['image_id'] - 1}.JPG", "image_id": lambda row: 1},
        {
            "image_id": lambda row: float(row["image_id"]),
            "category_id": lambda row: float(row["category_id"]),
        },
        {"image_id": lambda row: str(row["image_id"]), "score": lambda row: str(row["score"])},
    ],
)
def test_id_conventions_and_encoding_of_other_tools_are_accepted(tmp_path, transforms):
    rows = transform_results(**transforms)[::-1]
    assert load_results(tmp_path, rows, encoding="utf-16") == load_results(tmp_path, RESULTS)


def test_ids_are_resolved_through_annotation_file(tmp_path):
    images = [{"id": 12 - index, "file_name": image.name} for index, image in enumerate(IMAGES)]
    categories = [{"id": 7, "name": "Green"}, {"id": 8, "name": "ripe"}, {"id": 0, "name": "unused"}]
    path = tmp_path / "annotations.json"
    path.write_text(json.dumps({"images": images, "categories": categories}))
    rows = transform_results(
        image_id=lambda row: 13 - row["image_id"], category_id=lambda row: 9 - row["category_id"]
    )
    assert load_results(tmp_path, rows, read_id_map(path)) == load_results(tmp_path, RESULTS)


def test_max_detections_keeps_highest_scores(tmp_path):
    rows = load_results(tmp_path, RESULTS[::-1], max_detections=1)
    assert [row["score"] for row in rows] == [row["score"] for row in RESULTS[::40]]


def test_ambiguous_numeric_image_ids_are_rejected(tmp_path):
    images = create_dataset(12).get_split("test")
    for index, image in enumerate(images):
        image.name = f"{12 - index:04}.jpg"
    with pytest.raises(InputError, match=r"could be those of truth\.json or file names"):
        load_results(tmp_path, RESULTS, images=images)


def convert_to_corners(row):
    return [*row["bbox"][:2], *np.add(row["bbox"][:2], row["bbox"][2:]).clip(0)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "not a list of COCO results"),
        ([{"image_id": 1}], "result 1 needs an image_id"),
        (transform_results(score=lambda row: float("nan")), "a score from 0 to 1"),
        (transform_results(image_id=lambda row: row["image_id"] - 1), "not in this sweep's test split"),
        (transform_results(image_id=lambda row: "train_0"), "such as 'train_0'"),
        (transform_results(category_id=lambda row: 1), "from 0 or from 1"),
        (transform_results(category_id=lambda row: 53), "do not fit the sweep's classes"),
        (transform_results(bbox=lambda row: [value / 640 for value in row["bbox"]]), "fractions"),
        (transform_results(bbox=convert_to_corners), "outside their images"),
    ],
)
def test_invalid_results_are_rejected(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load_results(tmp_path, rows)
