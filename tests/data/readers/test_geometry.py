import math

import cv2
import numpy as np
import pytest

from pomona.data.readers.geometry import bound_ellipse, bound_rotated_box
from tests.data.builders import ImageSpec, get_boxes, to_coco, to_voc
from tests.data.exports import to_cvat, to_label_studio_annotation

SPEC = ImageSpec("a.png", [("apple", 12, 19, 52, 29)])  # 40 × 10, about (32, 24)
ROTATED_BOX = ("apple", 27, 4, 37, 44)
VOC_ROTATION = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
ROBNDBOX = f"<robndbox><cx>32</cx><cy>24</cy><w>40</w><h>10</h><angle>{math.pi / 2}</angle></robndbox>"
CVAT_BOX = '<box label="apple" xtl="12" ytl="19" xbr="52" ybr="29" rotation="270.00"/>'
POLYGON = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x in (12, 52) for y in (19, 29))


def to_rotated_coco(**fields):
    document = to_coco([SPEC])
    document["annotations"][0] |= {"attributes": {"rotation": 90.0}, **fields}
    return document


def to_rotated_label_studio():
    value = {"x": 3700 / 64, "y": 400 / 48, "width": 4000 / 64, "height": 1000 / 48, "rotation": 90}
    annotation = to_label_studio_annotation([value | {"rectanglelabels": ["apple"]}])
    return [{"data": {"image": "a.png"}, "annotations": [annotation]}]


ROTATED_FILES = {
    "coco": ("labels.json", to_rotated_coco(segmentation=[])),
    "coco with rectangle": ("labels.json", to_rotated_coco(segmentation=[[12, 19, 52, 19, 52, 29, 12, 29]])),
    "coco with outline": ("labels.json", to_rotated_coco(segmentation=[[27, 4, 37, 4, 37, 44, 27, 44]])),
    "coco with mask": ("labels.json", to_rotated_coco(bbox=[27, 4, 10, 40], segmentation={"counts": "a"})),
    "voc": ("a.xml", to_voc(SPEC).replace("<bndbox>", f"{VOC_ROTATION}<bndbox>")),
    "rolabelimg": ("a.xml", f"<annotation><object><name>apple</name>{ROBNDBOX}</object></annotation>"),
    "labelme xml": (
        "a.xml",
        f"<annotation><object><name>apple</name><type>bounding_box</type><polygon>{POLYGON}</polygon>"
        "<attributes>occluded=False, rotation=90.0</attributes></object></annotation>",
    ),
    "cvat": ("labels.xml", to_cvat(f'<image name="a.png">{CVAT_BOX}</image>')),
    "label studio": ("labels.json", to_rotated_label_studio()),
    "supervisely": (
        "a.png.json",
        {
            "size": {},
            "objects": [{"classTitle": "apple", "points": [[12, 19], [51, 28]], "angle": math.pi / 2}],
        },
    ),
    "csv": ("labels.csv", "file,class,cx,cy,w,h,angle_deg\na.png,apple,32,24,40,10,90\n"),
}


@pytest.mark.parametrize("case", ROTATED_FILES)
def test_rotated_box_is_bounded_after_rotation(scan_labels, case):
    scan = scan_labels(*ROTATED_FILES[case])
    assert (get_boxes(scan), scan.errors) == ([ROTATED_BOX], [])


def test_yolo_row_with_angle_is_an_error(scan_labels):
    assert "may be an angle" in scan_labels("a.txt", "0 .5 .5 .6 .2 1.5708\n").errors[0].message


def test_rotated_shapes_match_opencv():
    for angle, width, height in (
        np.random.default_rng(0).integers([-360, 100, 100], [360, 900, 900], (20, 3)).tolist()
    ):
        corners = cv2.boxPoints(((0, 0), (width, height), angle))
        box = bound_rotated_box((-width / 2, -height / 2, width / 2, height / 2), math.radians(angle))
        np.testing.assert_allclose(box, [*corners.min(0), *corners.max(0)], atol=1e-3)
        outline = cv2.ellipse2Poly((0, 0), (width, height), angle, 0, 360, 1)
        box = bound_ellipse(0, 0, width, height, math.radians(angle))
        np.testing.assert_allclose(box, [*outline.min(0), *outline.max(0)], atol=1)
