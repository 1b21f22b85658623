import pytest

from pomona.data import paths
from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    ROW,
    WRITERS,
    ImageSpec,
    make_image,
    make_specs,
    scan_directory,
    write_file,
    write_images,
    write_yolo,
)


def test_yaml_file_as_root_suggests_its_directory(tmp_path):
    write_file(tmp_path / "data.yaml", "names: [pear]")
    with pytest.raises(InputError, match="Pass the directory that contains the images") as raised:
        load_directory_dataset(str(tmp_path / "data.yaml"))
    assert str(raised.value).endswith(str(tmp_path))


def test_directory_beyond_file_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "MAX_FILES", 5)
    with pytest.raises(InputError, match="limit of 5 files"):
        scan_directory(write_yolo(tmp_path, make_specs(3)))


@pytest.mark.parametrize("format_key", WRITERS)
def test_hidden_and_unrelated_files_are_ignored(tmp_path, format_key):
    root = WRITERS[format_key](tmp_path, make_specs(4))
    expected = load_directory_dataset(str(root))
    for path in [path for path in root.rglob("*") if path.is_file()]:
        for name in (f"._{path.name}", ".DS_Store", "Thumbs.db", f"__MACOSX/{path.name}"):
            write_file(path.parent / name, b"\0\5\26\7")
    write_file(root / "README.txt", "Taken in 2024")
    write_file(root / "notes.json", {"year": 2024})
    write_file(root / "SegmentationClass/p0.png", make_image("mask"))
    (root / "loop").symlink_to(root)
    actual = load_directory_dataset(str(root))
    assert (actual.digest, actual.notes) == (expected.digest, expected.notes)


@pytest.mark.parametrize(
    ("directory", "files", "reported_files"),
    [
        ("runs/detect/train", [], ["runs/detect"]),
        ("custom/train2", ["args.yaml", "weights/best.pt"], ["custom/train2"]),
        ("found", ["predictions.json", "counts.csv"], []),
    ],
)
def test_trainer_output_directories_are_skipped(tmp_path, directory, files, reported_files):
    expected = load_directory_dataset(str(write_yolo(tmp_path, make_specs(4))))
    for name in ["p0.txt", *files]:
        write_file(tmp_path / directory / name, ROW)
    write_images(tmp_path / directory, [ImageSpec("p0.jpg"), ImageSpec("labels.jpg")])
    assert load_directory_dataset(str(tmp_path)).digest == expected.digest
    assert [problem.file for problem in scan_directory(tmp_path).problems] == reported_files
