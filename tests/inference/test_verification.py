import numpy as np
import pytest

from pomona import load
from pomona.inference import loading, onnx_engine
from pomona.inference.verification import are_detections_close
from tests.inference.helpers import USER_CONFIG, create_image, read_json, run_cli


def create_candidates(shift=0.0, top_score=0.9):
    """One fruit among 399 background candidates."""
    boxes = np.arange(400.0)[:, None] * 30 + [0, 0, 20, 20]
    scores = np.full((400, 1), 0.01, np.float32)
    boxes[0], scores[0] = boxes[0] + shift, top_score
    return boxes, scores


@pytest.mark.parametrize(
    ("shift", "top_score", "expected"),
    [(1.5, 0.87, True), (3, 0.9, False), (0, 0.8, False), (0, 0.01, False), (0, np.nan, False)],
)
def test_one_deviating_detection_fails_the_bf16_check(shift, top_score, expected):
    pair = create_candidates(), create_candidates(shift, top_score)
    assert are_detections_close(*pair, 0.7, 0.4) is are_detections_close(*pair[::-1], 0.7, 0.4) is expected


def test_image_without_detections_verifies_nothing():
    assert not are_detections_close(*[create_candidates(top_score=0.1)] * 2, 0.7, 0.4)


@pytest.mark.skipif(not onnx_engine.has_openvino(), reason="requires OpenVINO")
def test_bf16_is_the_default_after_one_check(run_path, onnx_file, image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_engine, "has_openvino_bf16", lambda: True)  # other CPUs fall back to float32
    default, exact = (load(run_path, config_dirs=[USER_CONFIG], precision=name) for name in ("auto", "fp32"))
    models = default, exact, load(onnx_file)
    actual, expected, _ = (model.predict(create_image(0)) for model in models)
    assert [model.engine.uses_bf16 for model in models] == [True, False, False]
    assert actual.scores[0] == pytest.approx(expected.scores[0], abs=0.02)
    assert np.abs(actual.boxes - expected.boxes[0]).max(1).min() < 0.01 * actual.width

    monkeypatch.delattr(loading, "is_bf16_accurate")
    assert run_cli("predict", run_path, image_directory, "--out", tmp_path / "out") == 0
    assert read_json(tmp_path / "out/predict.json")["bf16"]
