import pytest

from tests.data.builders import (
    BOX,
    WRITERS,
    ImageSpec,
    get_boxes,
    get_problems,
    get_splits,
    make_image,
    make_specs,
    scan_directory,
    to_coco,
    write_file,
    write_images,
)


def test_file_names_define_splits_and_classes_match_by_name(tmp_path):
    for split, classes in (("train", ["apple", "pear"]), ("val", ["pear", "apple"])):
        write_file(tmp_path / f"{split}2017/a.png", make_image(split))
        write_file(
            tmp_path / f"annotations/instances_{split}2017.json", to_coco([ImageSpec("a.png")], classes)
        )
    scan = scan_directory(tmp_path)
    assert get_boxes(scan, "train2017/a.png") == get_boxes(scan, "val2017/a.png") == [BOX]
    assert [image.split for image in scan.images] == ["train", "val"]


def test_split_files_take_precedence_over_combined_files(tmp_path):
    specs = make_specs(4)
    write_images(tmp_path / "images", specs)
    for name, subset in {"all": specs, "trainval": specs[:3], "train": specs[:2], "val": specs[2:3]}.items():
        write_file(tmp_path / f"{name}.json", to_coco(subset))
    write_file(tmp_path / "test.json", to_coco(specs[3:]))
    scan = scan_directory(tmp_path)
    assert list(get_splits(scan).values()) == ["train", "train", "val", "test"]
    assert scan.counts["boxes_read"] == 4
    assert [problem.file for problem in get_problems(scan, "other_labels")] == ["all.json", "trainval.json"]


def test_irregular_ids_paths_and_categories_are_handled(tmp_path):
    write_images(tmp_path, [ImageSpec("a.png"), ImageSpec("unlisted.png")])
    document = {
        "images": [{"id": "7", "file_name": "C:\\Users\\li\\A.PNG"}],
        "categories": [
            {"id": 0, "name": "fruit", "supercategory": "none"},
            {"id": 1, "name": "apple", "supercategory": "fruit"},
        ],
        "annotations": [
            {"image_id": 7, "category_id": 1.0, "bbox": ["8", 6, 16, 24], "iscrowd": 1},
            {"image_id": 7, "category_id": 1, "bbox": [], "segmentation": [[8, 6, 24, 9, 9, 30]]},
            {"image_id": 8, "category_id": 1, "bbox": [1, 1, 2, 2]},
            {"image_id": 7, "category_id": 2, "bbox": [1, 1, 2, 2]},
        ],
    }
    write_file(tmp_path / "_annotations.coco.json", document)
    scan = scan_directory(tmp_path)
    assert (scan.classes, get_boxes(scan, "a.png")) == (["apple"], [BOX, BOX])
    assert scan.images[0].is_crowd.tolist() == [True, False]
    assert [
        len(get_problems(scan, kind)) for kind in ("missing_image", "unknown_class", "unlabelled_left_out")
    ] == [1] * 3
    assert scan.counts["boxes_left_out"] == 2


def test_caption_files_are_ignored(tmp_path):
    WRITERS["coco"](tmp_path, make_specs(3))
    captions = {
        "images": to_coco(make_specs(3))["images"],
        "annotations": [{"image_id": 0, "caption": "Apples"}],
    }
    write_file(tmp_path / "annotations/captions.json", captions)
    scan = scan_directory(tmp_path)
    assert (scan.counts["boxes_used"], scan.problems) == (3, [])


def test_test_images_with_withheld_labels_are_not_background(tmp_path):
    write_images(tmp_path, make_specs(4))
    write_file(tmp_path / "train.json", to_coco(make_specs(3)))
    write_file(tmp_path / "test.json", to_coco([ImageSpec("p3.png", [])]))
    scan = scan_directory(tmp_path)
    assert (get_splits(scan)["p3.png"], scan.blocking_problems) == ("left_out", [])


@pytest.mark.parametrize(
    "duplicate",
    [ImageSpec("day1/a.png", [("apple", 1, 2, 3, 4)]), ImageSpec("day2/a.jpg"), ImageSpec("day2/a.png", [])],
)
def test_best_of_two_entries_for_an_image_is_read(tmp_path, duplicate):
    expected = ImageSpec("day2/a.png", [("apple", 5, 6, 7, 8)])
    write_images(tmp_path, [expected])
    write_file(tmp_path / "labels.json", to_coco([duplicate, expected]))
    scan = scan_directory(tmp_path)
    assert (get_boxes(scan), scan.counts["boxes_left_out"]) == (expected.boxes, len(duplicate.boxes))


def test_normalized_boxes_are_an_error(tmp_path):
    scan = scan_directory(WRITERS["coco"](tmp_path, [ImageSpec("a.png", [("apple", 0.1, 0.2, 0.5, 0.6)])]))
    assert [problem.kind for problem in scan.errors] == ["in_fractions"]
