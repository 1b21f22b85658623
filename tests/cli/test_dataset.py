import json
import os
import subprocess
import sys

import pytest
from pycocotools.coco import COCO

from pomona.cli.dataset import run_cache, run_check
from pomona.data.cache import measure_cache_usage, open_image_cache
from pomona.data.datasets import load_directory_dataset
from pomona.errors import InputError
from tests.data.builders import (
    BOX,
    ROW,
    ImageSpec,
    make_specs,
    snapshot_directory,
    write_file,
    write_voc,
    write_yolo,
    write_yolo_tiles,
)


def test_check_writes_files_without_modifying_dataset(tmp_path):
    root = write_voc(tmp_path / "果园 (1)", [*make_specs(9), ImageSpec("z.png", [BOX, ("pear", 3, 3, 3, 9)])])
    before = snapshot_directory(root)
    arguments = [str(root), "--out", str(tmp_path / "out"), "--export", "yolo", "recipe.image_size=64"]
    assert run_check(arguments) == 0
    assert snapshot_directory(root) == before
    check = json.loads((tmp_path / "out/check.json").read_bytes())
    assert [check[key] for key in ("format", "images", "boxes", "classes")] == [1, 10, 10, ["apple", "pear"]]
    assert [(problem["file"], problem["line"]) for problem in check["problems"] if problem["file"]] == [
        ("Annotations/z.xml", 5)
    ]
    assert [split["images"] for split in check["splits"].values()] == [7, 1, 2]
    ground_truth = COCO(str(tmp_path / "out/annotations.json"))
    assert [entry["bbox"] for entry in ground_truth.anns.values()] == [[8, 6, 16, 24]] * 10
    assert sum(image["split"] == "test" for image in ground_truth.imgs.values()) == 2


def test_check_lists_errors_and_returns_2(tmp_path, capsys):
    write_file(write_yolo(tmp_path, make_specs(5)) / "labels/p1.txt", f"{ROW}3{ROW[1:]}")
    assert run_check([str(tmp_path)]) == 2
    assert "labels/p1.txt:2: class 3 is not in data.yaml" in capsys.readouterr().out
    assert run_check([str(tmp_path), "dataset.skip_bad=true", "dataset.split=[0.5,0.25,0.25]"]) == 0


def test_check_writes_page_for_unusable_dataset(tmp_path):
    write_file(tmp_path / "set/a.txt", ROW)
    assert run_check([str(tmp_path / "set"), "--out", str(tmp_path / "out")]) == 2
    assert "Training would stop" in (tmp_path / "out/check.html").read_text("utf-8")


def test_check_prints_markup_and_control_characters_literally(tmp_path, capsys):
    write_yolo(tmp_path, make_specs(3))
    write_file(tmp_path / "data.yaml", 'names: ["[/bold]:apple:\\e[2J"]')
    run_check([str(tmp_path)])
    assert "[/bold]:apple:\\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "set/check"], "inside the dataset"),
        (["--export", "yolo"], "needs --out"),
        (["--export", "yolo", "--out", "."], "already exists"),
        (["--out", "yolo/file"], "cannot be written"),
        (["dataset.splt_seed=1"], "Did you mean split_seed"),
        (["recipe.image_size=big"], "number of pixels"),
        (["dataset.split=0.5,0.25,0.25"], "write a list"),
        (["dataset.split=[0.5"], "cannot be parsed"),
        (["(1)"], "Quote a path"),
    ],
)
def test_check_rejects_invalid_arguments(tmp_path, monkeypatch, arguments, message):
    write_yolo(tmp_path / "set", make_specs(3))
    write_file(tmp_path / "yolo/file", "")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        run_check(["set", *arguments])


def test_check_imports_no_heavy_library(tmp_path):
    program = (
        "import sys, pomona.cli.dataset as cli; cli.run_check(sys.argv[1:]); "
        "print({'torch', 'hydra', 'matplotlib'} & set(sys.modules))"
    )
    write_yolo_tiles(write_yolo(tmp_path, make_specs(3)), "DSC_1")
    command = [sys.executable, "-c", program, tmp_path]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output(command, env=environment).splitlines()[-1] == b"set()"


@pytest.mark.parametrize(
    "override", ["dataset.split=[.5,.25,.25]", "dataset.format='yolo'", "dataset.where=null"]
)
def test_check_parses_overrides_like_train(tmp_path, override):
    assert run_check([str(write_yolo(tmp_path, make_specs(4))), override]) == 0


def test_check_strips_hydra_quotes(tmp_path):
    assert run_check([str(write_yolo(tmp_path, make_specs(3))), r"dataset.group='p(\d)'"]) == 0


def test_cache_shows_usage_and_clears_only_cache_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("POMONA_CACHE", str(tmp_path / "cache"))
    unrelated_file = write_file(tmp_path / "cache/images/640/holiday.jpg", "not pomona's")
    open_image_cache(load_directory_dataset(str(write_yolo(tmp_path / "set", make_specs(3)))), 640)
    assert run_cache([]) == 0
    assert "2.8 MB  images at 640 px" in capsys.readouterr().out
    assert run_cache(["--clear"]) == 0
    assert (measure_cache_usage(), unrelated_file.exists()) == ({}, True)


def test_cache_rejects_non_numeric_limit(monkeypatch):
    monkeypatch.setenv("POMONA_CACHE_GB", "plenty")
    with pytest.raises(InputError, match="POMONA_CACHE_GB"):
        run_cache([])
