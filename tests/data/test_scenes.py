from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from pomona.data.datasets import load_directory_dataset
from pomona.data.indexing import overlaps
from pomona.data.provenance import find_seen_images, write_source_record
from pomona.errors import InputError
from tests.data.builders import (
    encode_image,
    get_problems,
    get_splits,
    scan_directory,
    write_file,
    write_yolo_image,
)
from tests.data.footage import ALTERATIONS, FRAME_SIZE, make_pan, make_texture


def write_frames(root, frames, prefix=""):
    for index, frame in enumerate(frames):
        write_yolo_image(root, f"{prefix}f{index:03}.jpg", frame)


def write_conveyor_image(root, name, position, brightness=1.0):
    """Write one fruit on a fixed background, in the cell `position` of a 4 × 4 grid."""
    image, (y, x) = make_texture("conveyor"), (np.array(divmod(position, 4)) + 0.5) / 4
    ImageDraw.Draw(image).circle((x * FRAME_SIZE, y * FRAME_SIZE), FRAME_SIZE / 20, "red")
    write_file(root / f"images/{name}.jpg", image.point(lambda value: value * brightness))
    write_file(root / f"labels/{name}.txt", f"0 {x} {y} 0.1 0.1")


def count_groups(root):
    return len({image.group_id for image in scan_directory(root).images})


def test_each_clip_is_one_group_in_one_split(tmp_path):
    write_frames(tmp_path, [frame for clip in range(6) for frame in make_pan(clip, 5)])
    runs = groupby(scan_directory(tmp_path).images, lambda image: (image.group_id, image.split))
    sizes = Counter((split, len(list(images))) for (_, split), images in runs)
    assert sizes == {("train", 5): 4, ("val", 5): 1, ("test", 5): 1}


@pytest.mark.parametrize("split_seed", range(2))
def test_long_walk_is_divided_into_blocks_with_gaps(tmp_path, split_seed):
    write_frames(tmp_path, make_pan("walk", 60, step=FRAME_SIZE // 4))
    scan = scan_directory(tmp_path, split_seed=split_seed)
    blocks = [(split, len(list(images))) for split, images in groupby(get_splits(scan).values())]
    blocks = blocks if blocks[0][0] == "test" else blocks[::-1]
    assert [split for split, _ in blocks] == ["test", "left_out", "train", "left_out", "val"]
    assert (blocks[0][1], blocks[4][1]) == (12, 6)
    assert {blocks[1][1], blocks[3][1]} <= {3, 4}  # frames overlap up to a distance of 3
    assert len(get_problems(scan, "scene_gap")) == blocks[1][1] + blocks[3][1]
    group_ids = {image.group_id for image in scan.used_images}
    assert len({(image.group_id, image.split) for image in scan.used_images}) == len(group_ids) > 3
    assert "left_out" not in get_splits(scan_directory(tmp_path, keep_leaks=True)).values()


def test_closed_loop_has_no_overlap_between_splits(tmp_path):
    scene = np.array(make_texture("loop", 60 * 40))
    write_frames(tmp_path, [Image.fromarray(np.roll(scene, -40 * n, 1)[:, :FRAME_SIZE]) for n in range(60)])
    splits = list(get_splits(scan_directory(tmp_path)).values())
    assert {"train", "val", "test"} < set(splits)
    assert all(len({splits[n], splits[n - 1], splits[n - 2]} - {"left_out"}) <= 1 for n in range(60))


def test_predefined_blocks_of_a_walk_lose_only_the_overlapping_training_frames(tmp_path):
    frames = make_pan("walk", 20, step=60)
    for split, block in {"test": frames[:4], "train": frames[4:16], "val": frames[16:]}.items():
        write_frames(tmp_path, block, f"{split}/")
    names = [problem.file for problem in get_problems(scan_directory(tmp_path), "leak")]
    assert names == [f"images/train/f{index:03}.jpg" for index in (0, 1, 10, 11)]


def test_randomly_split_video_is_rejected(tmp_path):
    for index, frame in enumerate(make_pan(0, 12)):
        write_yolo_image(tmp_path, f"{['train', 'val', 'train', 'test'][index % 4]}/{index}.jpg", frame)
    with pytest.raises(InputError, match=r"6 of 6 training images.*dataset\.resplit=true"):
        load_directory_dataset(str(tmp_path))


def test_single_scene_is_rejected_unless_group_overrules_it(tmp_path):
    write_frames(tmp_path, make_pan(0, 10))
    with pytest.raises(InputError, match=r"there are 1, in 10 images; dataset\.group"):
        load_directory_dataset(str(tmp_path))
    dataset = load_directory_dataset(str(tmp_path), group=".+")
    assert len(dataset.images) == 10
    assert "Training images that may share a source image with val or test, kept: 7." in dataset.caveats


@pytest.mark.parametrize("directories", [[""], ["train/", "train/", "val/", "test/"]])
def test_fixed_background_does_not_merge_different_fruit(tmp_path, directories):
    root = tmp_path / "data"
    for position in range(12):
        write_conveyor_image(root, f"{directories[position % len(directories)]}f{position}", position)
    dataset = load_directory_dataset(str(root))
    assert len({image.group_id for image in dataset.images}) == 12
    assert any("one background, treated as independent: 12 images" in caveat for caveat in dataset.caveats)
    write_source_record(tmp_path / "sources.npz", dataset)
    seen_images = find_seen_images(tmp_path / "sources.npz", dataset, dataset.images)
    assert seen_images == [image for image in dataset.images if image.split != "test"]


def test_fixed_background_merges_frames_with_the_same_boxes(tmp_path):
    for position in range(10):
        write_conveyor_image(tmp_path, f"f{position}", position)
    write_conveyor_image(tmp_path, "f9b", 9, brightness=1.6)
    assert count_groups(tmp_path) == 10
    write_file(tmp_path / "labels/f9b.txt", "0 0.9 0.9 0.1 0.1")
    assert count_groups(tmp_path) == 11


def test_equal_shapes_of_different_colors_on_a_blank_background_are_independent(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        draw = ImageDraw.Draw(image := Image.new("RGB", (320, 320), (20, 40, 20)))
        for x, y, radius in [(60, 70, 36), (250, 60, 20), (150, 170, 28), (70, 260, 17), (240, 240, 39)]:
            draw.circle((x, y), radius, tuple(rng.integers(60, 255, 3).tolist()))
        write_yolo_image(tmp_path, f"f{index}.jpg", image)
    assert count_groups(tmp_path) == 12
    assert get_problems(scan_directory(tmp_path), "fixed_background")


@pytest.mark.parametrize("order", ["name", "time", None])
def test_neighbors_by_name_or_capture_time_are_verified(tmp_path, monkeypatch, order):
    monkeypatch.setattr(overlaps, "propose_pairs", lambda features: np.empty((0, 2), int))
    for clip in range(3):
        for index, frame in enumerate(make_pan(clip, 2, 30)):
            exif = Image.Exif()
            if order == "time":
                exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = (
                    f"2024:08:17 1{clip}:00:0{index}"
                )
            number = [9, 10, 99, 100, 999, 1000][2 * clip + index] if order == "name" else 3 * index + clip
            write_yolo_image(tmp_path, f"f{number}.jpg", encode_image(frame, "JPEG", exif=exif))
    assert count_groups(tmp_path) == (3 if order else 6)


def test_verified_pairs_are_cached(tmp_path, monkeypatch):
    write_frames(tmp_path, make_pan(0, 30, step=50))
    expected, verified, measure_overlap = get_splits(scan_directory(tmp_path)), [], overlaps.measure_overlap
    monkeypatch.setattr(
        overlaps, "measure_overlap", lambda *pair: verified.append(pair) or measure_overlap(*pair)
    )
    assert (get_splits(scan_directory(tmp_path)), verified) == (expected, [])
    write_yolo_image(tmp_path, "new.jpg", make_texture("new"))
    scan_directory(tmp_path)
    assert 0 < len(verified) < 15


def test_real_altered_copies_and_pans_join_their_photo(real_data, tmp_path):
    paths = sorted((real_data / "green-apple/images/train").glob("*_7.jpg"))[: 2 * len(ALTERATIONS)]
    for index, (path, alter) in enumerate(zip(paths, 2 * list(ALTERATIONS.values()), strict=True)):
        tile = Image.open(path)
        first, second = tile.crop((0, 0, 400, 400)), tile.crop((150, 40, 550, 440))
        for prefix, image in {"a": first, "b": second, "c": alter(second)}.items():
            write_yolo_image(tmp_path, f"{prefix}{index}.jpg", image)
    groups = {
        (image.name.rpartition("/")[2][1:], image.group_id) for image in scan_directory(tmp_path).images
    }
    assert len(groups) == len({group_id for _, group_id in groups}) == len(paths)
