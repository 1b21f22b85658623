import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import ImageOps

from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    ImageSpec,
    get_locations,
    get_problems,
    get_splits,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_yolo,
    write_yolo_image,
    write_yolo_tiles,
)
from tests.data.footage import make_pan


def make_presplit_specs():
    return [*make_specs(4, "train/a"), *make_specs(1, "val/b"), *make_specs(1, "test/c")]


def test_generated_split_follows_fractions_and_seed(tmp_path):
    write_yolo(tmp_path, make_specs(20))
    first = get_splits(scan_directory(tmp_path))
    assert Counter(first.values()) == {"train": 14, "val": 2, "test": 4}
    assert Counter(get_splits(scan_directory(tmp_path, split=(0.5, 0.25, 0.25))).values())["val"] == 5
    assert get_splits(scan_directory(tmp_path, split_seed=1)) != first


def test_new_image_moves_at_most_one_group_per_split_boundary(tmp_path):
    before = get_splits(scan_directory(write_yolo(tmp_path, make_specs(30))))
    for index in range(8):
        write_yolo_image(tmp_path, f"new{index}.png", make_image(index))
        after = get_splits(scan_directory(tmp_path))
        moves = [{before[name], after[name]} for name in before if before[name] != after[name]]
        assert moves.count({"train", "val"}) <= 1 >= moves.count({"train", "test"})
        assert {"val", "test"} not in moves
        before = after


def test_every_generated_split_has_boxes(tmp_path):
    write_yolo(tmp_path, make_specs(3) + [ImageSpec(f"empty{index}.png", []) for index in range(9)])
    dataset = load_directory_dataset(str(tmp_path))
    assert sorted(image.split for image in dataset.images if len(image.boxes)) == ["test", "train", "val"]


@pytest.mark.parametrize(("predefined", "generated", "count"), [("val", "test", 4), ("test", "val", 2)])
def test_missing_split_is_generated_from_train(tmp_path, predefined, generated, count):
    scan = scan_directory(write_yolo(tmp_path, make_specs(18, "train/a") + make_specs(3, f"{predefined}/b")))
    assert [image.name for image in scan.get_split(predefined)] == [
        f"images/{predefined}/b{n}.png" for n in range(3)
    ]
    assert (scan.generated_splits, len(scan.get_split(generated))) == ([generated], count)


def test_leaked_training_image_is_excluded_unless_keep_leaks(tmp_path):
    write_yolo(tmp_path, make_presplit_specs())
    write_yolo_image(tmp_path, "train/leak.jpg", make_image("test/c0.png"))
    dataset = load_directory_dataset(str(tmp_path))
    assert (
        len(dataset.get_split("train")),
        len(dataset.get_split("test")),
        dataset.counts["leaks_left_out"],
    ) == (4, 1, 1)
    assert any("leak.jpg" in note and "keep_leaks" in note for note in dataset.notes)
    dataset = load_directory_dataset(str(tmp_path), keep_leaks=True)
    assert (len(dataset.get_split("train")), dataset.counts["leaks_kept"]) == (5, 1)


def test_mostly_leaked_split_is_rejected_unless_resplit(tmp_path):
    for index in range(4):
        write_yolo_tiles(tmp_path, f"DSC_{index}", "{source}_{n}.png")
    for split, numbers in {"train": range(4), "val": [4], "test": [5]}.items():
        write_file(tmp_path / f"{split}.txt", "".join(f"DSC_{i}_{n}\n" for i in range(4) for n in numbers))
    with pytest.raises(InputError, match=r"16 of 16 training images.*dataset\.resplit=true"):
        load_directory_dataset(str(tmp_path))
    dataset = load_directory_dataset(str(tmp_path), resplit=True)
    assert (len(dataset.images), len({(image.group_id, image.split) for image in dataset.images})) == (24, 4)


def test_suspected_tiles_are_not_excluded_from_train(tmp_path):
    splits = ["train", "train", "val", "test"]
    write_yolo(
        tmp_path,
        [
            ImageSpec(f"{split}/tree{tree}_{index}.png")
            for tree in range(5)
            for index, split in enumerate(splits)
        ],
    )
    scan = scan_directory(tmp_path)
    assert (len(scan.get_split("train")), len(get_problems(scan, "possible_leak"))) == (10, 10)


def test_val_equal_to_train_is_rejected_unless_keep_leaks(tmp_path):
    write_yolo(tmp_path, make_specs(4, "train/a") + make_specs(1, "test/c"))
    write_file(tmp_path / "data.yaml", "names: [apple]\ntrain: images/train\nval: images/train")
    with pytest.raises(InputError, match="resplit"):
        load_directory_dataset(str(tmp_path))
    dataset = load_directory_dataset(str(tmp_path), keep_leaks=True)
    assert np.array_equal(*([image.name for image in dataset.get_split(name)] for name in ("train", "val")))


def test_val_equal_to_test_is_regenerated(tmp_path):
    write_yolo(tmp_path, make_specs(8, "train/a") + make_specs(1, "val/b"))
    write_file(
        tmp_path / "data.yaml", "names: [apple]\ntrain: images/train\nval: images/val\ntest: images/val"
    )
    scan = scan_directory(tmp_path)
    assert (get_splits(scan)["b0.png"], scan.generated_splits) == ("test", ["val"])
    assert get_locations(scan, "val_in_test") == [("images/val/b0.png", None)]


@pytest.mark.parametrize("options", [{"split": (0.5, 0.25, 0.25)}, {"split_seed": 1}, {"difficult": "use"}])
def test_option_without_effect_is_rejected(tmp_path, options):
    with pytest.raises(InputError, match="no effect"):
        scan_directory(write_yolo(tmp_path, make_presplit_specs()), **options)


def test_leak_is_detected_across_directories_with_split_affixes(tmp_path):
    names = [f"pear_{split}/7_jpg.rf.{digit * 32}.jpg" for split, digit in (("train", "a"), ("test", "b"))]
    scan = scan_directory(write_yolo(tmp_path, [*map(ImageSpec, names), *make_specs(3, "pear_train/p")]))
    assert get_locations(scan, "leak") == [(f"images/{names[0]}", None)]


def test_single_group_error_suggests_group_option(tmp_path):
    write_yolo_tiles(tmp_path, "frame", "{source}_{n}.png")
    with pytest.raises(InputError, match=r"in 6 images; dataset\.group"):
        load_directory_dataset(str(tmp_path))
    assert len(load_directory_dataset(str(tmp_path), group="(.+)").images) == 6


@pytest.mark.parametrize("seed", range(3))
def test_splits_and_digest_do_not_depend_on_paths(tmp_path, seed):
    rng, first_root, second_root = np.random.default_rng(seed), tmp_path / "first", tmp_path / "second"
    frames = make_pan(seed, 16, step=48) + make_pan(seed + 10, 3) + [make_image(n) for n in range(12)]
    for index, frame in enumerate(frames):
        write_yolo_image(first_root, f"{index}.png", frame)
        write_yolo_image(second_root, f"{rng.choice(['a', 'b/c'])}/x{rng.bytes(4).hex()}.png", frame)
    first, second = (load_directory_dataset(str(root)) for root in (first_root, second_root))
    assert [(i.digest, i.split) for i in first.images] == [(i.digest, i.split) for i in second.images]
    assert first.digest == second.digest


def test_large_group_is_skipped_to_keep_the_fractions(tmp_path):
    write_yolo(tmp_path, make_specs(30, "big") + make_specs(10, "x"))
    for seed in range(5):
        scan = scan_directory(tmp_path, group=r"(big|x\d)", split_seed=seed, split=(0.8, 0.1, 0.1))
        assert Counter(get_splits(scan).values()) == {"train": 32, "val": 4, "test": 4}


def write_val_with_copies_in_test(root, copy_count):
    write_yolo(root, make_specs(16, "train/a") + make_specs(4, "val/b") + make_specs(1, "test/c"))
    for index in range(copy_count):
        write_yolo_image(root, f"test/d{index}.jpg", ImageOps.mirror(make_image(f"val/b{index}.png")))


def test_val_image_that_repeats_test_is_excluded(tmp_path):
    write_val_with_copies_in_test(tmp_path, 1)
    scan = scan_directory(tmp_path)
    assert (get_splits(scan)["b0.png"], len(scan.get_split("val")), scan.generated_splits) == (
        "left_out",
        3,
        [],
    )


@pytest.mark.parametrize("copy_count", [3, 4])
def test_val_that_mostly_repeats_test_is_taken_from_train(tmp_path, copy_count):
    write_val_with_copies_in_test(tmp_path, copy_count)
    scan = scan_directory(tmp_path)
    excluded = [name for name, split in get_splits(scan).items() if split == "left_out"]
    assert excluded == [f"b{index}.png" for index in range(copy_count)]
    assert (scan.generated_splits, len(scan.get_split("val"))) == (["val"], 2)
    assert scan.to_index().caveats[0].endswith(f"also in test, excluded from val: {copy_count}.")


@pytest.mark.parametrize("is_listed_twice", [False, True])
def test_keep_leaks_keeps_val_that_equals_test(tmp_path, is_listed_twice):
    write_yolo(tmp_path, make_specs(4, "train/a") + make_specs(2, "val/b"))
    if is_listed_twice:
        write_file(
            tmp_path / "data.yaml", "names: [apple]\ntrain: images/train\nval: images/val\ntest: images/val"
        )
    else:
        for directory in ("images", "labels"):
            shutil.copytree(tmp_path / directory / "val", tmp_path / directory / "test")
    dataset = load_directory_dataset(str(tmp_path), keep_leaks=True)
    val, test = ([image.digest for image in dataset.get_split(name)] for name in ("val", "test"))
    assert val == test and len(dataset.get_split("train")) == 4
    assert dataset.caveats[0].endswith("also in test, kept, inflating scores: 2.")
