"""Every option in `conf/`, and random combinations of options, from training to export.

They train in bf16 on a CPU that has it; emulation would take days. Nothing is downloaded,
and the cases are independent, so `pytest -n` can distribute them.
"""

import random
import shutil
from functools import cache

import numpy as np
import pytest

from pomona.config.catalog import list_model_options
from pomona.config.compose import compose_config
from pomona.config.instantiate import build_detector
from pomona.errors import InputError
from pomona.inference.export import export_onnx
from pomona.inference.torch_engine import load_trained_model
from pomona.inference.verification import create_synthetic_input
from pomona.training.devices import resolve_precision
from pomona.training.profiling import run_dry_step
from tests.models.helpers import list_option_overrides
from tests.slow.option_checks import RankPair, SnapshotRunDirectory, record_gradients, train_run
from tests.tiny import read_metrics
from tests.training.helpers import assert_runs_identical, format_callback_override

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

COMBINATION_COUNT = 20
CASES = [*list_option_overrides(), *(f"combination{seed}" for seed in range(COMBINATION_COUNT))]
LEVELS = "[3,4]", "[4,5]", "[2,3,4]", "[2,3,4,5]"

STOP_VAL_MAP50, MIN_TEST_MAP50 = 0.6, 0.4
LARGE_WEIGHT_BYTES = 100e6  # a larger model does not learn at the common learning rate
# Epochs of 25 steps, until the val score is reached.
COMMON_OVERRIDES = [
    "dataset.train_images=100",
    "dataset.val_images=12",
    "dataset.test_images=12",
    "recipe.batch_size=4",
    "recipe.epochs=40",
    "recipe.lr=0.002",
    "recipe.warmup_epochs=0.5",
    "recipe.augment.mosaic=0",
]
# Fewer regions or queries, and the lower learning rates of these detectors. An option needs no entry.
EXTRA_OVERRIDES = {
    "model=faster_rcnn": ["model.detector.regions=32", "recipe.lr=0.0003"],
    "model=dfine": ["model.detector.queries=20", "model.detector.denoising_queries=20", "recipe.lr=0.0008"],
    "model=rtdetr": ["model.detector.queries=20", "model.detector.denoising_queries=20", "recipe.lr=0.0004"],
    "model=ssd": ["recipe.batch_size=2", "dataset.train_images=50", "recipe.lr=0.0001"],
}


def adapt_to_short_run(overrides):
    """Add overrides that turn off downloads, and let an anchor-based head learn in a few hundred steps."""
    model = compose_config(overrides).model
    names = [name for name in ("backbone", "detector") if getattr(model, name).get("pretrained")]
    gains = ["model.head.criterion.objectness_gain=30"] * (
        "objectness_gain" in model.head.get("criterion", {})
    )
    return [*overrides, *gains, *(f"model.{name}.pretrained=false" for name in names)]


def draw_combination(seed):
    """Draw an option of each part and a list of levels, and return those that are accepted together.

    They are added in random order. One that does not fit must be refused with an InputError.
    """
    rng, accepted = random.Random(seed), []
    choices = {group: names for group, names in list_model_options().items() if group != "model"}
    choices["model.levels"] = LEVELS
    for key in rng.sample(sorted(choices), len(choices)):
        candidate = [*accepted, f"{key}={rng.choice(choices[key])}"]
        try:
            build_detector(compose_config(candidate), 1, load_pretrained=False)
            accepted = candidate
        except InputError as error:
            print(f"Refused: {' '.join(candidate)}: {error}")
    return accepted


@cache
def resolve_case(case):
    """Return the overrides of `case`, which have passed the check that precedes a run."""
    selection = case.split() if "=" in case else draw_combination(int(case.removeprefix("combination")))
    overrides = [*adapt_to_short_run(selection), *COMMON_OVERRIDES, *EXTRA_OVERRIDES.get(case, [])]
    print("Accepted:", *selection)
    is_large = run_dry_step(compose_config(overrides), 1).weight_bytes > LARGE_WEIGHT_BYTES
    return [*overrides, *["recipe.lr=0.0003"] * (is_large and case not in EXTRA_OVERRIDES)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pair = RankPair(tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.close()


@pytest.fixture
def output_directory(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # a checkpoint has up to 1 GB


@pytest.mark.parametrize("case", CASES)
def test_case_learns_resumes_exactly_and_exports(case, output_directory):
    stop = format_callback_override(
        "stop", "tests.slow.option_checks.ScoreThresholdStop", threshold=STOP_VAL_MAP50
    )
    overrides = [*resolve_case(case), stop]
    run = train_run(SnapshotRunDirectory(output_directory / "uninterrupted"), overrides)
    result = run.read_result()
    print(f"{case}: test mAP50 {result['test']['map50']:.2f} after {result['epochs']} epochs")
    assert result["hardware"]["precision"] == resolve_precision("auto", "cpu")
    assert result["test"]["map50"] > MIN_TEST_MAP50

    interrupted = run.get_snapshot(result["epochs"] - 1)
    first_row = read_metrics(interrupted.path)[0]
    assert_runs_identical(train_run(interrupted, overrides).path, run.path)
    assert read_metrics(interrupted.path)[0] == first_row  # with its time stamp, so it was not trained again

    model = load_trained_model(run.path)
    _, deviations = export_onnx(model, create_synthetic_input(model.metadata.image_size), dynamic_batch=True)
    assert all(pixels < 0.05 and score < 2e-4 for pixels, score in deviations.values()), deviations


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_produce_the_single_process_gradient(case, ranks, output_directory):
    overrides, is_training = resolve_case(case), True
    expected_gradients, is_stochastic = record_gradients(output_directory / "train", overrides, is_training)
    if is_stochastic:  # each rank draws its own dropout masks or denoising queries; eval mode has none
        is_training = False
        expected_gradients, _ = record_gradients(output_directory / "eval", overrides, is_training)
    for gradients, _ in ranks.call(record_gradients, output_directory / "ranks", overrides, is_training):
        for gradient, expected in zip(gradients, expected_gradients, strict=True):
            assert np.linalg.norm(gradient - expected) < 1e-3 * np.linalg.norm(expected)
