import math

import pytest

from tests.data.builders import BOX, get_boxes, get_problems

RECTANGLE = {"name": "rect", "x": 8, "y": 6, "width": 16, "height": 24}


def make_export(shapes, attributes):
    """The regions are keyed by index, as VIA 1 writes them."""
    regions = ({"shape_attributes": shape, "region_attributes": attributes} for shape in shapes)
    return {"a.png1": {"filename": "a.png", "regions": dict(enumerate(regions))}}


def test_each_shape_is_bounded_or_reported(scan_labels):
    shapes = [
        {"name": "ellipse", "cx": 16, "cy": 18, "rx": 12, "ry": 8, "theta": math.pi / 2},
        {"name": "polygon", "all_points_x": [8, 24, 9], "all_points_y": [6, 9, 30]},
        {"name": "polyline", "all_points_x": [8, 24, 9, 8], "all_points_y": [6, 9, 30, 7]},
        {"name": "circle", "cx": 20, "cy": 20, "r": 5},
        {"name": "polyline", "all_points_x": [8, 15, 24], "all_points_y": [6, 9, 30]},
        {"name": "point", "cx": 1, "cy": 2},
    ]
    scan = scan_labels("via.json", make_export(shapes, {"fruit": "apple"}))
    assert get_boxes(scan) == [BOX, BOX, BOX, ("apple", 15, 15, 25, 25)]
    assert len(get_problems(scan, "not_a_box")) == 2


@pytest.mark.parametrize(
    ("attributes", "expected_class"),
    [
        ({}, "0"),
        ({"kind": {"apple": True, "pear": False}, "comment": ""}, "apple"),
        ({"Label": "apple", "occluded": "yes"}, "apple"),
    ],
)
def test_class_attribute_is_inferred(scan_labels, attributes, expected_class):
    assert scan_labels("via.json", make_export([RECTANGLE], attributes)).classes == [expected_class]


def test_ambiguous_class_attribute_requires_a_setting(scan_labels):
    export = make_export([RECTANGLE], {"fruit": "apple", "ripeness": "green"})
    assert (
        "dataset.class_attribute to one of fruit, ripeness"
        in scan_labels("via.json", export).errors[0].message
    )
    assert scan_labels("via.json", export, class_attribute="ripeness").classes == ["green"]
