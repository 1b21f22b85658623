import shutil

import pytest

from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    BOX,
    ROW,
    ImageSpec,
    get_boxes,
    get_locations,
    get_problems,
    make_image,
    make_specs,
    scan_directory,
    to_voc,
    write_file,
    write_voc,
    write_yolo,
)


@pytest.mark.parametrize(
    ("images", "labels"),
    [
        ("{}", "{}"),
        ("images/{}", "labels/{}"),
        ("{}/images", "{}/labels"),
        ("raw/{}", "boxes/{}"),
        ("2024/{}/JPEGImages", "2024/{}/txt"),
        ("my_{}_images", "my_{}_labels"),
        ("{}批图片", "{}批标注"),
    ],
)
@pytest.mark.parametrize("directories", [("north", "south"), ("train", "valid"), ("1", "2")])
def test_equal_file_names_are_paired_by_directory(tmp_path, images, labels, directories):
    for label, directory in enumerate(directories):
        write_file(tmp_path / images.format(directory) / "a.b.JPG", make_image(directory))
        write_file(tmp_path / labels.format(directory) / "a.b.TXT", f"{label}{ROW[1:]}")
    scan = scan_directory(tmp_path)
    assert [image.labels.tolist() for image in scan.images] == [[0], [1]]
    assert scan.images[0].group_id != scan.images[1].group_id


def test_label_matching_two_images_is_an_error(tmp_path):
    write_file(tmp_path / "a.jpg", make_image(1))
    write_file(tmp_path / "a.png", make_image(2))
    write_file(tmp_path / "a.txt", ROW)
    assert get_locations(scan_directory(tmp_path), "ambiguous_image") == [("a.txt", None)]
    write_file(tmp_path / "a.xml", to_voc(ImageSpec("a.png")))
    assert get_boxes(scan_directory(tmp_path), "a.png") == [BOX]


def test_label_file_name_takes_precedence_over_stored_path(tmp_path):
    write_voc(tmp_path, make_specs(2))
    write_file(tmp_path / "Annotations/p1.xml", to_voc(ImageSpec("p0.png", [("apple", 1, 2, 3, 4)])))
    write_file(tmp_path / "JPEGImages/old.png", make_image("old"))
    write_file(tmp_path / "Annotations/renamed.xml", to_voc(ImageSpec("C:\\x\\old.png")))
    write_file(tmp_path / "Annotations/lost.xml", to_voc(ImageSpec("lost.png")))
    scan = scan_directory(tmp_path)
    assert [get_boxes(scan, name) for name in ("p0.png", "p1.png", "old.png")] == [
        [BOX],
        [("apple", 1, 2, 3, 4)],
        [BOX],
    ]
    assert (get_locations(scan, "missing_image"), scan.counts["boxes_left_out"]) == (
        [("Annotations/lost.xml", None)],
        1,
    )


def test_format_with_most_annotated_images_is_selected_by_default(tmp_path):
    write_yolo(tmp_path, make_specs(3))
    write_file(tmp_path / "xml/p0.xml", to_voc(ImageSpec("p0.png")))
    scan = scan_directory(tmp_path)
    assert scan.format == "yolo"
    assert "dataset.format=voc" in get_problems(scan, "other_labels")[0].message
    assert scan_directory(tmp_path, format="voc").counts["boxes_read"] == 1


def test_image_labelled_only_in_another_format_is_an_error(tmp_path):
    write_yolo(tmp_path, make_specs(4))
    (tmp_path / "labels/p0.txt").unlink()
    write_file(tmp_path / "xml/p0.xml", to_voc(ImageSpec("p0.png")))
    assert [(problem.kind, problem.file) for problem in scan_directory(tmp_path).errors] == [
        ("mixed_formats", "xml/p0.xml")
    ]
    assert len(load_directory_dataset(str(tmp_path), skip_bad=True).images) == 3


def test_orphaned_label_is_not_paired_with_another_subset(tmp_path):
    write_yolo(tmp_path, [ImageSpec("north/a.png"), ImageSpec("north/b.png"), ImageSpec("south/b.png")])
    (tmp_path / "images/north/a.png").rename(tmp_path / "images/south/a.png")
    scan = scan_directory(tmp_path)
    assert (get_boxes(scan, "a.png"), get_locations(scan, "missing_image")) == (
        [],
        [("labels/north/a.txt", None)],
    )


def test_superseded_labels_are_read_only_on_request(tmp_path):
    write_yolo(tmp_path, make_specs(4))
    shutil.copytree(tmp_path / "labels", tmp_path / "labels_old")
    (tmp_path / "labels/p0.txt").unlink()
    scan = scan_directory(tmp_path)
    assert scan.counts["boxes_read"] == 3
    assert "dataset.labels=labels_old" in get_problems(scan, "other_labels")[0].message
    assert scan_directory(tmp_path, labels="labels_old").counts["boxes_read"] == 4
    with pytest.raises(InputError, match="no label files"):
        scan_directory(tmp_path, labels="label")


def test_labels_are_paired_with_image_rather_than_mask(tmp_path):
    for directory in ("rgb", "masks"):
        write_file(tmp_path / directory / "a.png", make_image(directory))
    write_file(tmp_path / "labels/a.txt", ROW)
    assert [(image.name, len(image.boxes)) for image in scan_directory(tmp_path).used_images] == [
        ("rgb/a.png", 1)
    ]


@pytest.mark.parametrize(
    ("files", "options"),
    [
        ({f"labels_old/north/{stem}.txt": ROW for stem in ("x", "p0", "p1")}, {}),
        ({"labels/south/x.txt": ROW}, {}),
        ({"images/north/x.xml": to_voc(ImageSpec("x.png"))}, {"format": "yolo"}),
        ({"images/north/x.json": '[{"image": "x.png", "annotations": []}]'}, {}),
        ({"labels/north/x.txt": ROW, "images/north/x.jpg": make_image(1)}, {"skip_bad": True}),
    ],
)
def test_image_with_unread_labels_is_not_background(tmp_path, files, options):
    write_yolo(tmp_path, make_specs(4, "north/p") + make_specs(1, "south/q"))
    for name, content in {"images/north/x.png": make_image("x"), **files}.items():
        write_file(tmp_path / name, content)
    scan = scan_directory(tmp_path, **options)
    assert (len(scan.used_images), scan.errors) == (5, [])
    assert ("images/north/x.png", None) in get_locations(scan, "unlabelled_left_out")
