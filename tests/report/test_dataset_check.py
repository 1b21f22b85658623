from html.parser import HTMLParser

import numpy as np
from PIL import Image

from pomona.data.datasets import load_directory_dataset
from pomona.data.tiling import analyze_small_boxes
from pomona.report.dataset_check import PREVIEW_COUNT, DatasetCheck, export_yolo
from tests.data.builders import (
    BOX,
    ImageSpec,
    encode_with_orientation,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_voc,
)


def parse_page(scan):
    check = DatasetCheck(scan, analyze_small_boxes(scan.used_images, 640))
    elements, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: elements.append((tag, dict(attributes)))
    parser.feed(check.render_page(b""))
    return elements


def test_page_draws_boxes_and_escapes_user_text(tmp_path):
    name = '"><script>alert(1)</script>'
    write_voc(tmp_path, [ImageSpec("a&b'.png", [(name, *BOX[1:]), (name, 1, 1, 1, 1)])])
    write_file(tmp_path / "tags.csv", "file,<script>\na&b'.png,<script>\n<script>,x")
    page = parse_page(scan_directory(tmp_path))
    assert "script" not in {tag for tag, _ in page}
    assert [
        [float(attributes[key]) for key in ("x", "y", "width", "height")]
        for tag, attributes in page
        if tag == "rect"
    ] == [[8, 6, 16, 24]]
    assert all(
        attributes[key].startswith("data:")
        for _, attributes in page
        for key in ("src", "href")
        if key in attributes
    )


def test_page_shows_images_with_problems_first(tmp_path):
    write_voc(tmp_path, [*make_specs(PREVIEW_COUNT + 5), ImageSpec("z.png", [("apple", 50, 9, 90, 20)])])
    previews = [
        attributes["aria-label"] for tag, attributes in parse_page(scan_directory(tmp_path)) if tag == "svg"
    ]
    assert (previews[0], len(set(previews))) == ("JPEGImages/z.png", PREVIEW_COUNT)


def test_yolo_export_round_trips_splits_and_boxes(tmp_path):
    same_stem = [
        ImageSpec("north/a.png", [("no", 1.25, 2, 30, 40)]),
        ImageSpec("south/a.png"),
        ImageSpec("empty.png", []),
    ]
    root = write_voc(tmp_path / "set", [*same_stem, *make_specs(6), ImageSpec("rotated.jpg")])
    write_file(root / "JPEGImages/rotated.jpg", encode_with_orientation(make_image("rotated"), 6))
    scan = scan_directory(root)
    export_yolo(scan, tmp_path / "yolo")
    dataset = load_directory_dataset(str(tmp_path / "yolo"))
    copies = {image.name.split("/", 2)[2]: image for image in dataset.images}
    assert (dataset.classes, len(copies)) == (scan.classes, 10)
    for image in scan.used_images:
        copy = copies[image.name.removeprefix("JPEGImages/")]
        assert (copy.split, copy.labels.tolist()) == (image.split, image.labels.tolist())
        assert Image.open(dataset.root / copy.name).size == (image.width, image.height)
        np.testing.assert_allclose(copy.boxes, image.boxes, atol=1e-5)
