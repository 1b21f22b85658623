import shutil

import numpy as np
import pytest
from PIL import Image

import pomona
from pomona.data.synthetic import draw_orchard
from tests.inference.helpers import USER_CONFIG, create_image, run_cli, train_slim_run


@pytest.fixture(scope="session")
def dataset_root(tmp_path_factory):
    """A YOLO dataset whose test images have several sizes and aspect ratios."""
    root = tmp_path_factory.mktemp("data")
    for split, image_count in {"train": 96, "val": 8, "test": 12}.items():
        for directory_name in ("images", "labels"):
            (root / directory_name / split).mkdir(parents=True)
        for index in range(image_count):
            pixels, boxes = draw_orchard(64, 3, np.random.default_rng([len(split), index]))
            size = [(64, 64), (200, 160), (70, 90)][index % 3 * (split == "test")]
            Image.fromarray(pixels).resize(size).save(root / "images" / split / f"{index:03}.jpg", quality=95)
            rows = np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]) / 64
            np.savetxt(root / "labels" / split / f"{index:03}.txt", rows, "0 %.6f %.6f %.6f %.6f")
    (root / "classes.txt").write_text("fruit\n")
    return root


@pytest.fixture(scope="session")
def run_path(tmp_path_factory, dataset_root):
    recipe = "epochs=6 batch_size=8 nominal_batch=null optimizer=adamw lr=0.01 warmup_epochs=0"
    recipe += " augment.mosaic=0 augment.zoom=0.1 augment.saturation=0.1"
    overrides = [
        "dataset=folder",
        f"dataset.root={dataset_root}",
        *(f"recipe.{item}" for item in recipe.split()),
    ]
    return train_slim_run(tmp_path_factory.mktemp("run"), *overrides)


@pytest.fixture
def run_copy(run_path, tmp_path):
    return shutil.copytree(run_path, tmp_path / "copy")


@pytest.fixture(scope="session")
def predictor(run_path):
    return pomona.load(run_path, config_dirs=[USER_CONFIG])


@pytest.fixture(scope="session")
def onnx_file(run_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "slim.onnx"
    assert run_cli("export", run_path, "--format", "onnx", "--out", path) == 0
    return path


@pytest.fixture
def image_directory(tmp_path):
    (subdirectory := tmp_path / "images" / "row 1").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "a.png", "梨.png"]):
        Image.fromarray(create_image(seed)).save(subdirectory / name)
    return subdirectory.parent
