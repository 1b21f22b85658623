"""Plans, configs and commands for the tests of the launchers."""

import re
import time

from pomona.cli.main import main
from pomona.config.schema import TrainerConfig
from pomona.sweeps.sweeper import plan_sweep
from tests.tiny import DATASET_OVERRIDES, RECIPE_OVERRIDES, TINY_OVERRIDES

GB = 10**9
ONE_EPOCH_OVERRIDES = [*DATASET_OVERRIDES, *RECIPE_OVERRIDES[:2], "recipe.epochs=1"]
STARTED_RUN_PATTERN = re.compile(r"^(.*): started on", re.MULTILINE)


def plan_tiny_runs(output_directory, *overrides, config_directories=()):
    by_key = {text.partition("=")[0]: text for text in (*TINY_OVERRIDES, *overrides)}
    return plan_sweep([*by_key.values(), f"output={output_directory}"], config_directories).runs


def build_trainer_config(devices=1, num_nodes=1, accelerator="auto", **fields):
    return TrainerConfig.model_construct(
        devices=devices, num_nodes=num_nodes, accelerator=accelerator, **fields
    )


def train_sweep(capsys, *arguments):
    """Run `pomona train -m` in this process, to reuse its fork server. Return the started runs' names."""
    assert main(["train", "-m", *map(str, arguments)]) == 0
    return STARTED_RUN_PATTERN.findall(capsys.readouterr().err)


def write_user_loss(directory, expression):
    """Define `loss=custom` as `expression`, and return the arguments that make it available."""
    (directory / "loss").mkdir(exist_ok=True)
    (directory / "loss/custom.yaml").write_text("_target_: user_loss.compute_distance")
    code = f"def compute_distance(predicted, target, size): return {expression}"
    (directory / "user_loss.py").write_text(code, "utf-8")
    return ["--config-dir", directory]


def wait_until(condition, timeout_seconds=600):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
