import base64
import json

import numpy as np

from pomona.data.cache import read_image
from tests.data.builders import (
    BOX,
    WRITERS,
    ImageSpec,
    encode_image,
    get_boxes,
    get_problems,
    make_image,
    scan_directory,
    to_labelme,
    write_file,
)


def test_shapes_become_bounding_boxes_or_are_reported(tmp_path):
    shapes = [
        ("rectangle", [[24, 30], [8, 6]]),
        ("circle", [[20, 20], [23, 24]]),
        (None, [[1, 9], [5, 2], [7, 4]]),
        ("point", [[3, 3]]),
        ("line", [[1, 1], [9, 9]]),
    ]
    write_file(tmp_path / "a.png", make_image("a"))
    path = write_file(
        tmp_path / "a.json",
        {
            "shapes": [
                {"label": "x", "shape_type": shape_type, "points": points} for shape_type, points in shapes
            ]
        },
    )
    scan = scan_directory(tmp_path)
    assert get_boxes(scan) == [("x", 8, 6, 24, 30), ("x", 15, 15, 25, 25), ("x", 1, 2, 7, 9)]
    lines = path.read_text().split("\n")
    assert ["point" in lines[problem.line] for problem in get_problems(scan, "not_a_box")] == [True, False]
    assert scan.counts["boxes_left_out"] == 2


def test_embedded_image_is_not_paired_with_another_subset(tmp_path):
    WRITERS["labelme"](tmp_path / "north", [ImageSpec("a.png")])
    data = base64.b64encode(encode_image(make_image("inside"))).decode()
    write_file(
        tmp_path / "south/a.json",
        {**to_labelme(ImageSpec("a.png")), "imagePath": "..\\x\\a.png", "imageData": data},
    )
    scan = scan_directory(tmp_path)
    assert get_boxes(scan, "south/a.png") == [BOX]
    assert np.array_equal(read_image(tmp_path, scan.images[1], 64), make_image("inside"))


def test_stored_image_path_takes_precedence_over_embedded_image(tmp_path):
    data = base64.b64encode(write_file(tmp_path / "pic/a.png", make_image("a")).read_bytes()).decode()
    write_file(tmp_path / "json/a.json", {**to_labelme(ImageSpec("..\\pic\\a.png")), "imageData": data})
    assert [(image.name, len(image.boxes)) for image in scan_directory(tmp_path).images] == [("pic/a.png", 1)]


def test_embedded_image_in_legacy_encoding_reports_cause(tmp_path):
    document = {
        **to_labelme(ImageSpec("果.png")),
        "imageData": base64.b64encode(encode_image(make_image("a"))).decode(),
    }
    write_file(tmp_path / "a.json", json.dumps(document, ensure_ascii=False).encode("gbk"))
    assert "UTF-8" in get_problems(scan_directory(tmp_path, encoding="gbk"), "damaged_image")[0].message
