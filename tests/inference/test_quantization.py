import numpy as np
import onnx
import pytest
import yaml

from pomona import load
from pomona.errors import InputError
from pomona.inference.export import export_onnx
from pomona.inference.onnx_engine import COMPILERS, ExportedModel
from pomona.inference.quantization import (
    PrecisionReducer,
    convert_to_float16,
    quantize_to_int8,
    sample_calibration_inputs,
)
from pomona.inference.trust import TrustPolicy
from pomona.inference.verification import create_synthetic_input
from tests.inference.helpers import USER_CONFIG, create_image, create_random_model, read_json, run_cli

TRUST = TrustPolicy([USER_CONFIG])


@pytest.mark.parametrize(
    ("precision", "weight_type"), [("fp16", onnx.TensorProto.FLOAT16), ("int8", onnx.TensorProto.INT8)]
)
def test_reduced_model_is_standard_onnx_and_keeps_its_val_score(run_path, onnx_file, precision, weight_type):
    original = ExportedModel.from_file(onnx_file)
    reduced = PrecisionReducer(run_path, precision, TRUST).convert_model(original)
    assert (reduced.exported.metadata, reduced.exported.nms_iou) == (original.metadata, original.nms_iou)

    graph = onnx.load_from_string(reduced.exported.content).graph
    assert {node.domain for node in graph.node} == {""}
    assert max(graph.initializer, key=lambda tensor: np.prod(tensor.dims)).data_type == weight_type
    int8_weights = [tensor for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.INT8]
    assert all(np.abs(onnx.numpy_helper.to_array(tensor)).max() <= 64 for tensor in int8_weights)
    original_graph = onnx.load(onnx_file).graph
    assert [*graph.input, *graph.output] == [*original_graph.input, *original_graph.output]

    expected = read_json(run_path / "result.json")["val"]["map50_95"]
    assert reduced.image_count == 8
    assert reduced.float32_scores["map50_95"] == pytest.approx(expected, abs=0.005)
    for scores in reduced.scores_by_runtime.values():
        assert scores["map50_95"] == pytest.approx(expected, abs=0.05)


def test_calibration_inputs_are_training_images(run_path, onnx_file):
    data, metadata = PrecisionReducer(run_path, "int8", TRUST).train_data, load(onnx_file).metadata
    assert len(data.images) == 96 and all("train" in image.name for image in data.images)
    inputs = list(sample_calibration_inputs(data, metadata))
    assert len({pixels.tobytes() for pixels in inputs}) == 96 and inputs[0].shape == (64, 64, 3)


def test_moved_dataset_must_be_named(run_copy, dataset_root, tmp_path):
    config = yaml.safe_load((run_copy / "config.yaml").read_text())
    config["dataset"]["root"] = str(tmp_path / "absent")
    (run_copy / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=r"needs the run's train and val images.*--dataset DIR"):
        PrecisionReducer(run_copy, "int8", TRUST)
    assert len(PrecisionReducer(run_copy, "int8", TRUST, dataset_root).val_data.images) == 8


@pytest.mark.slow
def test_export_command_writes_a_file_that_predicts(run_path, tmp_path, capsys):
    assert run_cli("export", run_path, "--precision", "int8", "--out", tmp_path / "model.onnx") == 0
    assert "On 8 val images, float32 has mAP50" in capsys.readouterr().out
    assert len(load(tmp_path / "model.onnx").predict(create_image()))


@pytest.mark.slow
@pytest.mark.parametrize("overrides", ["model=dfine", "model=yolo26", "model=yolov5 model/block=c2f_dcn"])
def test_other_architectures_convert(overrides):
    sample = create_synthetic_input(64)
    exported, _ = export_onnx(create_random_model(overrides.split(), 64), sample, dynamic_batch=True)
    expected = np.sort(COMPILERS["onnxruntime"](exported.content, 1, 1)(sample, 0)[1], None)
    for convert in (convert_to_float16, lambda model: quantize_to_int8(model, [sample])):
        onnx.checker.check_model(model := convert(onnx.load_from_string(exported.content)), full_check=True)
        for runtime in {"onnxruntime", exported.preferred_runtime}:
            _, scores = COMPILERS[runtime](model.SerializeToString(), 1, 1)(sample, 0)
            assert np.corrcoef(np.sort(scores, None), expected)[0, 1] > 0.9
