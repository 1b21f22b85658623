import base64
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.builders import BOX, encode_image, get_boxes, get_problems, make_specs, scan_directory
from tests.data.exports import write_supervisely


@pytest.mark.parametrize("mode", ["P", "L", "1"])
def test_each_shape_is_bounded_or_reported(scan_labels, mode):
    mask = Image.fromarray(np.pad(np.full((24, 16), 255, np.uint8), 2)).convert(mode)
    content = encode_image(mask, **{"transparency": 0} if mode == "P" else {})
    objects = [
        {"geometryType": "rectangle", "points": {"exterior": [[8, 6], [23, 29]]}},
        {"bitmap": {"origin": [6, 4], "data": base64.b64encode(zlib.compress(content)).decode()}},
        {"geometryType": "line", "points": {"exterior": [[8, 6], [23, 29]]}},
        {"geometryType": "bitmap", "bitmap": {"origin": [0, 0], "data": "AAAA"}},
    ]
    document = {
        "size": {"width": 64, "height": 48},
        "objects": [entry | {"classTitle": "apple"} for entry in objects],
    }
    scan = scan_labels("ann/a.png.json", document)
    assert get_boxes(scan) == [BOX, BOX]
    assert [len(get_problems(scan, kind)) for kind in ("not_a_box", "bad_box")] == [1, 1]


def test_project_has_ordered_classes_and_a_file_for_every_image(tmp_path):
    write_supervisely(tmp_path, make_specs(4), ["pear", "apple"])
    (tmp_path / "ann/p0.png.json").unlink()
    scan = scan_directory(tmp_path)
    assert (scan.classes, len(scan.used_images), scan.errors) == (["pear", "apple"], 3, [])
