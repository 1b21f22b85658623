import pytest

from tests.data.builders import (
    BOX,
    ImageSpec,
    get_boxes,
    get_problems,
    make_image,
    scan_directory,
    write_file,
)
from tests.data.exports import to_label_studio_annotation, to_label_studio_values

(RECTANGLE,) = to_label_studio_values(ImageSpec("a.png"))
UNLABELLED_RECTANGLE = {key: value for key, value in RECTANGLE.items() if key != "rectanglelabels"}


def make_tasks(*annotations, image="a.png", **fields):
    return [{"data": {"image": image}, "annotations": list(annotations), **fields}]


def encode_brush(runs):
    """Return the bit stream of `runs`, each a pixel count and the value of all four channels."""
    bits = f"{4 * sum(count for count, _ in runs):032b}{7:05b}" + "1111" * 4
    bits += "".join(f"100{4 * count - 1:016b}{value:08b}" for count, value in runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_each_shape_is_bounded_or_reported(scan_labels):
    runs = [(6 * 64 + 8, 0), *[(16, 255), (48, 0)] * 24, (18 * 64 - 8, 0)]
    values = [
        {"points": [[12.5, 12.5], [37.5, 20], [20, 62.5]], "polygonlabels": ["apple"]},
        {
            "x": 25,
            "y": 37.5,
            "radiusX": 18.75,
            "radiusY": 100 / 6,
            "rotation": 90,
            "ellipselabels": ["apple"],
        },
        {"format": "rle", "rle": encode_brush(runs), "brushlabels": ["apple"]},
        {"x": 1, "y": 2, "width": 0.3, "keypointlabels": ["stem"]},
        {"choices": ["sunny"]},
    ]
    scan = scan_labels("export.json", make_tasks(to_label_studio_annotation(values)))
    assert (get_boxes(scan), len(get_problems(scan, "not_a_box")), scan.errors) == ([BOX] * 3, 1, [])


def test_shape_with_separate_labels_is_one_box(scan_labels):
    values = [UNLABELLED_RECTANGLE, UNLABELLED_RECTANGLE | {"labels": ["apple"]}]
    annotation = {"result": [{"id": "same", "value": value} for value in values]}
    assert get_boxes(scan_labels("export.json", make_tasks(annotation))) == [BOX]
    flat_task = {"image": "a.png", "box": [values[0] | {"original_width": 64}], "label": [values[1]]}
    assert get_boxes(scan_labels("export.json", [flat_task])) == [BOX]


@pytest.mark.parametrize(
    ("expected_fields", "other_fields"),
    [
        ({"updated_at": "2026-02-01"}, {"updated_at": "2026-01-01"}),
        ({"ground_truth": True}, {"updated_at": "2026-01-01"}),
        ({}, {"was_cancelled": True}),
    ],
)
def test_one_of_several_annotations_is_read(scan_labels, expected_fields, other_fields):
    other = to_label_studio_annotation([RECTANGLE | {"x": 50}], **other_fields)
    tasks = make_tasks(to_label_studio_annotation([RECTANGLE], **expected_fields), other)
    assert get_boxes(scan_labels("export.json", tasks)) == [BOX]


def test_task_with_only_predictions_is_not_background(tmp_path, scan_labels):
    write_file(tmp_path / "b.png", make_image("b"))
    annotation = to_label_studio_annotation([RECTANGLE])
    scan = scan_labels(
        "export.json", make_tasks(annotation) + make_tasks(image="b.png", predictions=[annotation])
    )
    assert [image.name for image in scan.used_images] == ["a.png"]


@pytest.mark.parametrize(
    "url", ["/data/local-files/?d=row%201/a%23b.png", "s3://bucket/a%23b.png?Expires=1", r"C:\photos\a#b.png"]
)
def test_image_is_found_from_its_url_at_any_scale(tmp_path, url):
    write_file(tmp_path / "a#b.png", make_image("a", (128, 96)))
    write_file(tmp_path / "1.json", make_tasks(to_label_studio_annotation([RECTANGLE]), image=url)[0])
    assert get_boxes(scan_directory(tmp_path)) == [("apple", 16, 12, 48, 60)]
