"""Helpers that train a small model, run commands on it and read their output."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
import yaml

from pomona.cli.main import main
from pomona.config.compose import compose_config
from pomona.config.instantiate import build_dataset_index, build_detector
from pomona.data.synthetic import draw_orchard
from pomona.inference.metadata import ModelMetadata
from pomona.inference.torch_engine import TrainedModel, to_image_tensor
from pomona.inference.verification import create_synthetic_input
from pomona.runs.run_directory import RunDirectory
from pomona.training.task import run_training
from tests.models.helpers import create_noise, randomize_norms

USER_CONFIG = Path(__file__).with_name("user_config")
SLIM_OVERRIDES = ["model/backbone=slim", "model/neck=none", "model.head.bins=4", "recipe.image_size=64"]


def train_slim_run(path, *overrides):
    config = compose_config([*SLIM_OVERRIDES, "trainer.precision=32", *overrides], [USER_CONFIG])
    run_training(config, build_dataset_index(config), RunDirectory(path))
    return path


def create_random_model(overrides, image_size):
    """Randomize offsets, gates and scores, which are constant after initialization and would hide a bug."""
    torch.manual_seed(0)
    config = compose_config([*overrides, f"recipe.image_size={image_size}"], [USER_CONFIG])
    detector = build_detector(config, 2, load_pretrained=False)
    with torch.no_grad():
        for name, parameter in detector.named_parameters():
            if ".field." in name:
                parameter.normal_(std=0.05)
            elif "class_towers" in name and name.endswith("2.bias"):
                parameter.zero_()
        image = to_image_tensor(create_synthetic_input(image_size)[None])
        images = torch.cat([image, image.flip(2), create_noise(2, 3, image_size, image_size)])
        randomize_norms(detector if detector.supports_dynamic_batch else detector.network.backbone, images)
    return TrainedModel(detector.create_fused_copy(), ModelMetadata(["a", "b"], image_size, 0.5, 300))


def run_cli(*arguments):
    return main([*map(str, arguments), "--config-dir", str(USER_CONFIG)])


def create_image(seed=0, width=64, height=48):
    return draw_orchard(max(width, height), 4, np.random.default_rng(seed))[0][:height, :width]


def read_json(path):
    return json.loads(path.read_bytes())


def read_counts(output_directory):
    with (output_directory / "counts.csv").open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def update_model_config(run_path, **nodes):
    config = yaml.safe_load((run_path / "config.yaml").read_text())
    config["model"] |= nodes
    (run_path / "config.yaml").write_text(yaml.safe_dump(config))


def assert_predictions_close(actual, expected):
    assert len(actual) == len(expected) > 0
    np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.02)
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)


def read_test_image_ids(run_path):
    """Return the image ids of the run's truth.json by base name."""
    images = read_json(run_path / "truth.json")["images"]
    return {image["file_name"].rpartition("/")[2]: image["id"] for image in images}
