"""A dataset and a recipe on which a run takes about a second, and helpers that start and read runs."""

import csv
import json
import subprocess
import sys
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
DATASET_OVERRIDES = [
    "dataset.train_images=10",
    "dataset.val_images=3",
    "dataset.test_images=4",
    "dataset.image_size=64",
]
RECIPE_OVERRIDES = [
    "recipe.image_size=64",
    "recipe.batch_size=4",
    "recipe.epochs=2",
    "recipe.augment.mosaic_off_epochs=1",
]
TINY_OVERRIDES = [*DATASET_OVERRIDES, *RECIPE_OVERRIDES]
TRAIN_COMMAND = [sys.executable, "-m", "src.train"]


def compose_tiny_config(*overrides):
    from pomona.config.compose import compose_config

    return compose_config([*TINY_OVERRIDES, "trainer.precision=32", *overrides])


def train_tiny_run(path, *overrides, **options):
    """Train in this process, and return the RunDirectory at `path`. `options` go to `run_training`."""
    # Imported here, so that tests which need only the constants do not import Lightning.
    from pomona.config.instantiate import build_dataset_index
    from pomona.runs.run_directory import RunDirectory
    from pomona.training.task import run_training

    config, directory = compose_tiny_config(*overrides), RunDirectory(path)
    run_training(config, build_dataset_index(config), directory, **options)
    return directory


def run_train_command(*arguments):
    command = [*TRAIN_COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=1800)


def read_results(output_directory):
    paths = sorted(output_directory.rglob("result.json"))
    return {path.parent: json.loads(path.read_bytes()) for path in paths}


def read_metrics(run_path):
    with (run_path / "metrics.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    return [{name: float(value) for name, value in row.items() if value} for row in rows]


def read_losses(run_path):
    return [[row[f"{term}_loss"] for term in ("box", "class", "dfl")] for row in read_metrics(run_path)]
