import json
import logging

import numpy as np
import pytest

from pomona import load
from pomona.data.synthetic import draw_orchard
from tests.oracle import compute_coco_ap
from tests.tiny import read_metrics, train_tiny_run
from tests.training.distributed import run_on_ranks
from tests.training.helpers import interrupt_after

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

LEARNING_OVERRIDES = [
    "dataset.train_images=102",
    "dataset.val_images=12",
    "dataset.test_images=12",
    "recipe.epochs=8",
]


def train_on_gpu(path, *overrides, **options):
    return train_tiny_run(
        path, "trainer.precision=auto", *overrides, accelerator="cuda", **options
    ).read_result()


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_run_learns_across_a_resume(tmp_path, caplog, precision, cuda_graphs):
    caplog.set_level(logging.INFO, "pomona")
    overrides = [
        *LEARNING_OVERRIDES,
        f"trainer.precision={precision}",
        f"trainer.cuda_graphs={cuda_graphs}",
        "recipe.nominal_batch=8",
        "logger=csv",
    ]
    with pytest.raises(InterruptedError):
        train_on_gpu(tmp_path, *overrides, report_progress=interrupt_after(3))
    saved_rows, result = read_metrics(tmp_path), train_on_gpu(tmp_path, *overrides)
    assert read_metrics(tmp_path)[:3] == saved_rows
    assert ("captured as CUDA graphs" in caplog.text) == cuda_graphs
    assert result["test"]["map50"] > 0.5
    truth, predictions = (
        json.loads((tmp_path / name).read_bytes()) for name in ("truth.json", "predictions.json")
    )
    assert result["test"]["map50_95"] == pytest.approx(compute_coco_ap(truth, predictions)["map50_95"])


def test_prediction_on_the_gpu_matches_the_cpu(tmp_path):
    train_on_gpu(tmp_path, *LEARNING_OVERRIDES)
    image = draw_orchard(96, 3, np.random.default_rng(0))[0]
    gpu_model, cpu_model = (load(tmp_path, engine=engine, confidence=0.01) for engine in ("auto", "torch"))
    actual, expected = gpu_model.predict(image), cpu_model.predict(image)
    assert gpu_model.engine.name == "cuda"
    assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.01)  # cuDNN uses TensorFloat-32
    assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.5


@pytest.mark.parametrize(
    "model", ["model=yolov7_tiny", "model=pear trainer.precision=16-mixed", "model=faster_rcnn", "model=ssd"]
)
def test_other_detectors_finish(tmp_path, model):
    assert train_on_gpu(tmp_path, *model.split(), "recipe.lr=0.0001")["status"] == "finished"


@pytest.mark.parametrize(
    ("world_size", "backend", "sync_batchnorm"), [(2, "gloo", False), (2, "gloo", True), (1, "nccl", False)]
)
def test_ranks_on_one_gpu_learn(tmp_path, world_size, backend, sync_batchnorm):
    arguments = [
        tmp_path / "run",
        *LEARNING_OVERRIDES,
        "recipe.batch_size=5",
        f"trainer.sync_batchnorm={sync_batchnorm}",
    ]
    results = run_on_ranks(world_size, tmp_path / "ranks", train_on_gpu, *arguments, backend=backend)
    assert results[0]["test"]["map50"] > 0.5
