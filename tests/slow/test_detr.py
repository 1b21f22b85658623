"""The transformers through training and every command on a finished run."""

import contextlib
import json

import numpy as np
import pytest
from PIL import Image

import pomona
from pomona.cli.main import main
from pomona.errors import DivergenceError
from pomona.inference.onnx_engine import ExportedModel
from tests.inference.helpers import create_image
from tests.tiny import train_tiny_run
from tests.training.distributed import run_on_ranks
from tests.training.helpers import assert_runs_identical, interrupt_after

pytest.importorskip("transformers")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

DENOISING = "model.detector.denoising_queries=10"


def train_run(path, last_epoch, *overrides):
    """When rank 0 is interrupted after `last_epoch`, the other ranks fail in their next collective."""
    with contextlib.suppress(*([InterruptedError, RuntimeError] if last_epoch else [])):
        train_tiny_run(path, DENOISING, *overrides, report_progress=interrupt_after(last_epoch))


@pytest.fixture(scope="module", params=["model=dfine", "model=rtdetr"])
def trained(request, tmp_path_factory):
    train_run(path := tmp_path_factory.mktemp("run"), None, request.param)
    return request.param, path


def test_resume_matches_uninterrupted_run(trained, tmp_path):
    model, expected_path = trained
    for last_epoch in (1, None):
        train_run(tmp_path, last_epoch, model)
    assert_runs_identical(tmp_path, expected_path)
    assert "transformers" in json.loads((tmp_path / "result.json").read_bytes())["versions"]


def test_resume_on_two_ranks_matches_uninterrupted_run(tmp_path):
    overrides = ["model=dfine", "recipe.schedule=plateau"]
    for index, (name, last_epoch) in enumerate([("expected", None), ("resumed", 1), ("resumed", None)]):
        run_on_ranks(2, tmp_path / str(index), train_run, tmp_path / name, last_epoch, *overrides)
    assert_runs_identical(tmp_path / "resumed", tmp_path / "expected")


def test_divergence_is_reported(tmp_path):
    with pytest.raises(DivergenceError):
        train_run(tmp_path, None, "model=dfine", "recipe.lr=1e30")


def test_engines_and_the_exported_file_agree(trained, tmp_path):
    _, run_path = trained
    onnx_file = tmp_path / "model.onnx"
    assert main(["export", str(run_path), "--out", str(onnx_file)]) == 0
    assert ExportedModel.from_file(onnx_file).nms_iou is None
    expected = pomona.load(run_path, engine="torch", confidence=0).predict(image := create_image())
    assert len(expected) > 1
    for source in (run_path, onnx_file):
        for engine in ("auto", "onnxruntime"):
            predictor = pomona.load(source, engine=engine, precision="fp32", confidence=0)
            actual = predictor.predict(image)
            assert predictor.engine.name != "torch" and len(actual) == len(expected)
            np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-4)
            distances = np.abs(actual.boxes[:, None] - expected.boxes).max(2)  # rounding may reorder rows
            assert distances.min(1).max() < 0.05


@pytest.mark.parametrize("layer", ["neck", "backbone"])
def test_heat_map_is_not_constant(trained, tmp_path, layer):
    from pomona.inference.layercam import compute_layercam
    from pomona.inference.sources import Frame
    from pomona.inference.torch_engine import TrainedModel, load_trained_model

    Image.fromarray(create_image()).save(path := tmp_path / "tree.png")
    model = load_trained_model(trained[1])
    model = TrainedModel(model.detector, model.metadata.apply_overrides(confidence=0))
    heat_map, boxes = compute_layercam(model, Frame(path.name, path), layer, None, (48, 64))
    assert len(boxes) and heat_map.max() == 1 > heat_map.min()
