import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pomona.errors import RunError
from pomona.inference import export, export_passes
from pomona.inference.export import CandidateNetwork, export_optimized_onnx
from pomona.inference.export_passes import WinogradConv, apply_winograd_pass, supports_sparse_boxes
from pomona.inference.onnx_engine import COMPILERS, has_openvino
from pomona.inference.torch_engine import to_image_tensor
from pomona.inference.verification import create_synthetic_input
from pomona.models.layers.conv import ConvNormAct
from tests.inference.helpers import SLIM_OVERRIDES, create_random_model
from tests.models.helpers import create_noise, randomize_norms


@pytest.fixture(scope="module")
def yolov8n():
    return create_random_model([], 96)


@given(st.integers(1, 5), st.integers(1, 5), st.integers(2, 12), st.integers(1, 9))
@torch.no_grad()
def test_winograd_conv_matches_convolution(in_channels, out_channels, height, width):
    torch.manual_seed(0)
    x = create_noise(1, in_channels, height, width)
    layer = randomize_norms(ConvNormAct(in_channels, out_channels, 3), create_noise(4, in_channels, 8, 8))
    expected = layer(x)
    layer.fuse()
    torch.testing.assert_close(WinogradConv(layer)(x), expected, atol=1e-4, rtol=1e-4)


def test_winograd_pass_rewrites_a_copy_and_skips_the_box_towers(yolov8n, monkeypatch):
    monkeypatch.setattr(export_passes, "IS_AVX2", True)
    monkeypatch.setattr(export_passes, "has_openvino", lambda: True)
    modules = apply_winograd_pass(yolov8n.detector).named_modules()
    names = [name for name, module in modules if isinstance(module, WinogradConv)]
    assert {name.partition(".")[0] for name in names} == {"backbone", "neck", "head"}
    assert not [name for name in names if "box_towers" in name]
    assert not any(isinstance(module, WinogradConv) for module in yolov8n.detector.modules())


def test_sparse_boxes_exclude_flip_tta_and_user_modules(yolov8n, monkeypatch):
    assert supports_sparse_boxes(yolov8n.detector)
    assert not supports_sparse_boxes(create_random_model(SLIM_OVERRIDES, 64).detector)
    monkeypatch.setattr(yolov8n.detector, "flip_tta", True)
    assert not supports_sparse_boxes(yolov8n.detector)


@pytest.mark.parametrize("head", ["dual", "anchor_v5"])
def test_torchscript_exporter_converts_a_dense_head(head, monkeypatch):
    model = create_random_model(["model/backbone=slim", "model/neck=none", f"model/head={head}"], 64)
    monkeypatch.setattr(export, "is_traceable", lambda _: True)  # the slim backbone is a user's module
    exported, _ = export_optimized_onnx(model, create_synthetic_input(64))
    inner_names = [node.name for node in onnx.load_from_string(exported.content).graph.node]
    assert any(name.startswith("/detector/head/") for name in inner_names)  # the fallback has no scopes


def test_failed_torchscript_export_prints_no_graph(capfd):
    class UnsupportedOperator(torch.nn.Module):
        detector = None

        def forward(self, images):
            return images.lgamma(), images.digamma()

    with pytest.raises(RunError, match="lgamma"):
        export._trace_optimized_network(UnsupportedOperator(), torch.ones(1, 3, 2, 2))
    assert capfd.readouterr() == ("", "")


def test_sparse_box_head_matches_dense_head_above_min_score(yolov8n):
    exported, _ = export_optimized_onnx(yolov8n, create_synthetic_input(96))
    pixels = np.ascontiguousarray(create_synthetic_input(96).swapaxes(0, 1))
    (boxes,), (scores,) = (
        output.numpy() for output in CandidateNetwork(yolov8n)(to_image_tensor(pixels[None]))
    )
    sorted_scores = np.sort(scores.max(1))[::-1]
    for runtime in ["onnxruntime", *["openvino"] * has_openvino()]:
        run_model = COMPILERS[runtime](exported.content, 1, 1)
        for min_score in (0, sorted_scores[99:101].mean(), sorted_scores[4:6].mean(), 1):
            sparse_boxes, sparse_scores = run_model(pixels, min_score)
            mask, sparse_mask = scores.max(1) >= min_score, sparse_scores.max(1) >= min_score
            assert len(sparse_mask) <= mask.sum() + 3  # each level keeps its top-scoring cell
            np.testing.assert_allclose(sparse_boxes[sparse_mask], boxes[mask], atol=0.01)
            np.testing.assert_allclose(sparse_scores[sparse_mask], scores[mask], atol=1e-4)
