import numpy as np
import pytest
from PIL import Image

from pomona.data.cache import open_image_cache, read_image
from pomona.data.datasets import load_directory_dataset
from tests.data.builders import (
    BOX,
    ROW,
    ImageSpec,
    encode_with_orientation,
    get_boxes,
    get_locations,
    get_problems,
    make_image,
    scan_directory,
    to_voc,
    write_file,
)


def scan_voc_image(root, spec, image=None):
    write_file(root / "a.jpg", image or make_image("a"))
    write_file(root / "a.xml", to_voc(spec))
    return scan_directory(root)


def test_boxes_of_real_rotated_images_cover_ripe_fruit(real_data):
    dataset = load_directory_dataset(str(real_data / "formats/tomato-phone-yolo"))
    image = next(image for image in dataset.images if (image.width, image.height) == (3000, 4000))
    pixels = open_image_cache(dataset, 400)[image].astype(int)
    ripe = (image.boxes[image.labels == dataset.classes.index("b_fully_ripened")] / 10).astype(int)
    redness = [np.median(pixels[y1:y2, x1:x2] @ [1, -1, 0]) for x1, y1, x2, y2 in ripe]
    assert np.median(redness) > 20 + np.median(pixels @ [1, -1, 0])


def test_each_box_is_used_corrected_or_excluded(tmp_path):
    boxes = [(8, 6, 24, 30), (30, 9, 20, 2), (-1, 40, 9, 49), (50, 9, 90, 20), (70, 1, 80, 9), (5, 5, 5, 9)]
    scan = scan_voc_image(tmp_path, ImageSpec("a.jpg", [("apple", *box) for box in [*boxes, boxes[0]]]))
    kept = [(8, 6, 24, 30), (20, 2, 30, 9), (0, 40, 9, 48), (50, 9, 64, 20), (8, 6, 24, 30)]
    assert [box[1:] for box in get_boxes(scan)] == kept
    assert [(problem.kind, problem.line) for problem in scan.problems if problem.line] == [
        ("corners", 5),
        ("clipped", 6),
        ("off_image", 7),
        ("off_image", 8),
        ("no_area", 9),
        ("repeated_box", 10),
    ]
    assert [scan.counts[f"boxes_{key}"] for key in ("read", "used", "mended", "left_out")] == [7, 2, 3, 2]


@pytest.mark.parametrize("orientation", range(5, 9))
def test_boxes_in_stored_orientation_are_rotated_with_image(tmp_path, orientation):
    stored = Image.new("RGB", (64, 48))
    stored.paste("white", BOX[1:])
    scan = scan_voc_image(tmp_path, ImageSpec("a.jpg"), encode_with_orientation(stored, orientation))
    ys, xs = np.nonzero(read_image(tmp_path, scan.images[0], 64)[..., 1] > 128)
    assert get_boxes(scan) == [("apple", xs.min(), ys.min(), xs.max() + 1, ys.max() + 1)]
    assert scan.counts["boxes_mended"] == 1


@pytest.mark.parametrize(
    ("size", "box", "has_warning"), [((48, 64), BOX, False), ((64, 48), ("apple", 8, 40, 24, 62), True)]
)
def test_exif_oriented_boxes_are_unchanged(tmp_path, size, box, has_warning):
    scan = scan_voc_image(
        tmp_path, ImageSpec("a.jpg", [box], size), encode_with_orientation(make_image("a"), 6)
    )
    assert (get_boxes(scan), bool(get_problems(scan, "unsure_rotation"))) == ([box], has_warning)


def test_yolo_boxes_are_assumed_exif_oriented_with_warning(tmp_path):
    write_file(tmp_path / "a.jpg", encode_with_orientation(make_image("a"), 6))
    write_file(tmp_path / "a.txt", ROW)
    scan = scan_directory(tmp_path)
    assert (get_boxes(scan), get_locations(scan, "unsure_rotation")) == (
        [("0", 6, 8, 18, 40)],
        [("a.txt", None)],
    )


@pytest.mark.parametrize(
    ("size", "box"),
    [((0, 0), BOX), ((48, 64), BOX), ((128, 96), BOX), ((640, 480), ("apple", 80, 60, 240, 300))],
)
def test_wrong_stored_size_is_reported_and_actual_size_used(tmp_path, size, box):
    scan = scan_voc_image(tmp_path, ImageSpec("a.jpg", [box], size))
    assert (get_boxes(scan), get_locations(scan, "wrong_size")) == ([BOX], [("a.xml", None)])


def test_image_rotated_after_labelling_is_an_error(tmp_path):
    scan = scan_voc_image(tmp_path, ImageSpec("a.jpg", [("apple", 8, 40, 24, 62)], (48, 64)))
    assert [problem.kind for problem in scan.errors] == ["wrong_frame"]


def test_many_out_of_bounds_boxes_are_an_error(tmp_path):
    scan = scan_voc_image(tmp_path, ImageSpec("a.jpg", [("apple", x, 9, x + 60, 20) for x in range(20, 40)]))
    assert [problem.kind for problem in scan.errors] == ["mostly_off_image"]


@pytest.mark.parametrize(("oversized_count", "expected"), [(6, ("apple", 4, 3, 12, 15)), (1, BOX)])
def test_files_with_same_wrong_size_are_scaled_together(tmp_path, oversized_count, expected):
    for index in range(12):
        box = ("apple", 80, 60, 120, 90) if index < oversized_count else BOX
        write_file(tmp_path / f"p{index}.png", make_image(index))
        write_file(tmp_path / f"p{index}.xml", to_voc(ImageSpec(f"p{index}.png", [box], (128, 96))))
    assert get_boxes(scan_directory(tmp_path), "p11.png") == [expected]
