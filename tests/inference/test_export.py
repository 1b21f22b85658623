import json

import cv2
import numpy as np
import onnx
import pytest

from pomona import load
from pomona.errors import RunError
from pomona.inference.export import CandidateNetwork, export_onnx, export_optimized_onnx
from pomona.inference.export_passes import supports_sparse_boxes
from pomona.inference.onnx_engine import create_session
from pomona.inference.torch_engine import to_image_tensor
from pomona.inference.verification import create_synthetic_input, measure_deviation
from tests.inference.helpers import (
    SLIM_OVERRIDES,
    USER_CONFIG,
    assert_predictions_close,
    create_image,
    create_random_model,
    read_json,
    run_cli,
)
from tests.models.helpers import list_options

EXPERIMENTS = [f"experiment={name}" for name in list_options("experiment")]
OTHER_MODELS = [f"model={name}" for name in list_options("model") if name not in list_options("experiment")]
DYNAMIC = "model/conv=odconv model.conv.at=stage3 model/block=kwc2f model.block.at=stage2 model/head=dyhead"


def assert_export_matches_pytorch(model, dynamic_batch):
    sample = create_synthetic_input(model.metadata.image_size)
    exported, deviations = export_onnx(model, sample, dynamic_batch)
    assert all(pixels < 0.05 and score < 2e-4 for pixels, score in deviations.values()), deviations
    session = create_session(exported.content, 1)
    if session.get_inputs()[0].shape[0] != 1:  # other images and another batch size than in the trace
        images = to_image_tensor(
            np.stack([sample[::-1], sample.swapaxes(0, 1), sample[:, ::-1]])
        ).contiguous()
        outputs = session.run(None, {"images": images.numpy()})
        for actual, expected in zip(outputs, CandidateNetwork(model)(images), strict=True):
            np.testing.assert_allclose(
                actual, expected, atol=1e-3 * max(1, expected.abs().max() / 20), rtol=1e-3
            )


@pytest.mark.slow
def test_dynamic_convolutions_and_dyhead_export():
    model = create_random_model([*SLIM_OVERRIDES, *DYNAMIC.split(), "model.head.blocks=1"], 64)
    assert_export_matches_pytorch(model, dynamic_batch=False)


@pytest.mark.slow
def test_export_includes_flip_tta():
    model = create_random_model([*SLIM_OVERRIDES, "model.mirror=true"], 64)
    assert_export_matches_pytorch(model, dynamic_batch=True)


@pytest.mark.slow
@pytest.mark.parametrize("override", EXPERIMENTS + OTHER_MODELS)
def test_every_model_exports(override):
    assert_export_matches_pytorch(model := create_random_model([override], 128), dynamic_batch=True)
    if supports_sparse_boxes(model.detector):
        assert export_optimized_onnx(model, create_synthetic_input(128))[1]["onnxruntime"].pixels < 0.05


def test_onnx_file_matches_pytorch_on_a_non_square_image(run_path, onnx_file):
    expected = load(run_path, engine="torch", config_dirs=[USER_CONFIG]).predict(
        image := create_image(1, 90, 60)
    )
    for engine in ("auto", "onnxruntime"):
        assert_predictions_close(load(onnx_file, engine=engine).predict(image), expected)


def test_onnx_file_is_fused_and_has_metadata_but_no_local_paths(run_path, onnx_file):
    proto = onnx.load(onnx_file)
    record = json.loads({entry.key: entry.value for entry in proto.metadata_props}["pomona"])
    assert (record["classes"], record["image_size"], record["tile"]) == (["fruit"], 64, None)
    assert record["threshold"] == read_json(run_path / "result.json")["val"]["threshold"]
    assert "BatchNormalization" not in {node.op_type for node in proto.graph.node}
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    assert b".py" not in onnx_file.read_bytes() and list(onnx_file.parent.iterdir()) == [onnx_file]


def test_onnx_file_scales_a_dark_12_bit_image_by_the_white_level_of_its_run(run_copy, tmp_path):
    result = read_json(run_copy / "result.json")
    result["data"]["white_levels"] = {"integer": 4095}
    (run_copy / "result.json").write_text(json.dumps(result))
    assert run_cli("export", run_copy, "--format", "onnx", "--out", tmp_path / "model.onnx") == 0
    pixels = create_image() // 4  # at 12 bits, these samples alone would suggest a 10-bit camera
    cv2.imwrite(str(path := tmp_path / "dark.png"), pixels[..., ::-1].astype(np.uint16) << 4)
    predictor = load(tmp_path / "model.onnx", confidence=0)
    expected = predictor.predict(pixels)
    for actual in (predictor.predict(path), *predictor.stream(path)):
        assert_predictions_close(actual, expected)
    assert not np.array_equal(predictor.predict(pixels * 4).scores, expected.scores)


def test_deviation_detects_a_shifted_box_or_score():
    rng = np.random.default_rng(0)
    expected = boxes, scores = rng.uniform(0, 640, (500, 4)), rng.random((500, 1))
    detections = np.column_stack([boxes, scores, np.zeros(500)])[:20]
    assert measure_deviation(detections, expected, (boxes[::-1], scores[::-1])).is_within_tolerance(640)
    for actual in ((boxes + 1, scores), (boxes, scores * 0.99), (boxes * np.nan, scores)):
        assert not measure_deviation(detections, expected, actual).is_within_tolerance(640)


def test_data_dependent_branch_fails_the_export():
    model = create_random_model(SLIM_OVERRIDES, 64)
    model.detector.backbone.register_forward_pre_hook(lambda _, x: x if x[0].mean() > 0 else None)
    with pytest.raises(RunError, match="cannot be exported"):
        export_onnx(model, create_synthetic_input(64), dynamic_batch=False)
