import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pomona import load
from pomona.errors import InputError
from pomona.inference.onnx_engine import apply_nms
from pomona.models.detector import select_detections
from tests.inference.helpers import USER_CONFIG
from tests.tiny import REPOSITORY_ROOT


def test_truncated_or_third_party_onnx_file_is_rejected(onnx_file, tmp_path):
    proto = onnx.load(onnx_file)
    del proto.metadata_props[:]
    for content in (b"", onnx_file.read_bytes()[:5000], proto.SerializeToString()):
        (tmp_path / "model.onnx").write_bytes(content)
        with pytest.raises(InputError, match="not a valid file from `pomona export`"):
            load(tmp_path / "model.onnx")


@pytest.mark.parametrize("engine", ["auto", "onnxruntime"])
def test_onnx_file_with_external_data_is_rejected(onnx_file, tmp_path, monkeypatch, engine):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load(onnx_file), "model.onnx", save_as_external_data=True, location="private.bin")
    with pytest.raises(InputError, match="not a valid file from `pomona export`"):
        load("model.onnx", engine=engine)


def test_cached_conversion_imports_no_torch_hydra_or_telemetry(run_path, predictor, image_directory):
    program = (
        "import json, os, sys, pomona;"
        "list(pomona.load(sys.argv[1], config_dirs=[sys.argv[2]], engine=sys.argv[4]).stream(sys.argv[3]));"
        "print(json.dumps([os.environ['ORT_DISABLE_TELEMETRY'], *sys.modules]))"
    )
    engine = predictor.engine.name.replace("cuda", "onnxruntime")
    load(run_path, config_dirs=[USER_CONFIG], engine=engine)  # fills the cache on a machine with a GPU too
    command = [sys.executable, "-c", program, run_path, USER_CONFIG, image_directory, engine]
    flag, *modules = json.loads(subprocess.check_output(command, cwd=REPOSITORY_ROOT / "src", timeout=300))
    assert flag == "1"
    assert not [name for name in modules if name in ("torch", "hydra") or "telemetry" in name]


@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 40), st.sampled_from([0, 0.5]))
def test_numpy_nms_matches_torch_nms(seed, class_count, max_detections, min_score):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(-10, 30, (200, 2))
    scores = (rng.random((200, class_count)) ** 8).round(3).astype("f")
    boxes = np.hstack([corners, corners + rng.uniform(15, 30, (200, 2))]).astype("f")
    expected = select_detections(torch.tensor(boxes[None]), torch.tensor(scores[None]), 0.5, max_detections)[
        0
    ]
    actual = apply_nms(boxes, scores, 0.5, max_detections, min_score)
    np.testing.assert_array_equal(actual, expected[expected[:, 4] > min_score])


@pytest.mark.parametrize("max_detections", [1, 30, 500])
def test_both_engines_select_the_top_pairs_without_nms(max_detections):
    rng = np.random.default_rng(0)
    boxes = np.tile(np.float32([0, 0, 20, 20]), (40, 1)) + rng.random((40, 4), "f")  # NMS would keep one
    scores = rng.uniform(0.01, 1, (40, 3)).astype("f")
    top_scores, indices = torch.tensor(scores).flatten().topk(min(max_detections, scores.size))
    expected = np.column_stack([boxes[indices.numpy() // 3], top_scores, indices % 3])
    (detections,) = select_detections(
        torch.tensor(boxes[None]), torch.tensor(scores[None]), None, max_detections
    )
    np.testing.assert_array_equal(detections, expected)
    np.testing.assert_array_equal(apply_nms(boxes, scores, None, max_detections), expected)
