"""Users' modules that call `Tensor.view` work in a channels-last detector."""

import copy
from functools import partial

import onnxruntime
import pytest
import torch
from torch import nn

from pomona.losses.iou import CIoU
from pomona.models.backbones.base import StagedBackbone
from pomona.models.builder import ModelBuilder, ModuleOverride
from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.models.detector import ComposedDetector
from pomona.models.heads.decoupled import DecoupledHead
from pomona.models.layers.c2f import C2f
from pomona.models.layers.conv import Conv, ConvNormAct
from pomona.models.memory_format import apply_memory_format
from pomona.models.necks.pan import PAN
from pomona.ops import dispatch
from tests.models.helpers import assert_finite_gradients, create_detector, create_noise, create_targets

IMAGES, TARGETS = create_noise(2, 3, 64, 64), create_targets((0, 0, 4, 6, 40, 48))


def view_as_groups(x):
    """Merge the batch and channel dimensions and split them again, which fails on a channels-last `x`."""
    return x.view(x.shape[0] * 2, -1).view(x.shape)


class ViewingLayer(nn.Module):
    """Calls `view` on its input, on a weight, and on the outputs of torch's and pomona's convolutions."""

    def __init__(self, channels, *_):
        super().__init__()
        self.torch_layers = nn.Sequential(
            nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels)
        )
        self.conv, self.conv_norm_act = Conv(channels, channels, 3), ConvNormAct(channels, channels, 3)

    def forward(self, x):
        y = view_as_groups(self.torch_layers(view_as_groups(x)))
        y = view_as_groups(self.conv_norm_act(view_as_groups(self.conv(y))))
        return x * (y + self.torch_layers[0].weight.view(-1).mean()).sigmoid()


class ViewingConv(nn.Conv2d):
    def forward(self, x):
        return view_as_groups(super().forward(view_as_groups(nn.functional.pad(x, (1, 1, 1, 1)))))


class ViewingNeck(PAN):
    def forward(self, features):
        return [view_as_groups(x) for x in super().forward([view_as_groups(x) for x in features])]


class ViewingHead(DecoupledHead):
    """Its logits are 4-D tensors, on which its other methods call `view`."""

    def forward(self, features):
        return [view_as_groups(x) for x in features]

    def decode(self, logits):
        return super().decode(super().forward([view_as_groups(x) for x in logits]))

    def compute_loss(self, logits, targets, box_loss):
        return super().compute_loss(super().forward([view_as_groups(x) for x in logits]), targets, box_loss)


class TinyBackbone(StagedBackbone):
    def __init__(self, builder):
        super().__init__(builder, nn.Sequential(ConvNormAct(3, 8, 3, 2), ConvNormAct(8, 16, 3, 2)))
        for level in (3, 4, 5):
            down = builder.build_downsample(f"stage{level - 1}", 16, 16)
            block = builder.build_block(f"stage{level - 1}", 16, 16, 1, shortcut=True, default=nn.Identity)
            self.add_stage(builder, level, 16, down=down, block=block)
        self.add_end(builder, 16)


class ViewingBackbone(TinyBackbone):
    def forward(self, x):
        return [view_as_groups(y) for y in super().forward(view_as_groups(x))]


OVERRIDES = {
    "attention": ModuleOverride("attention", ViewingLayer, ["end"]),
    "block": ModuleOverride("block", ViewingLayer, ["stage2"]),
    "inner block": ModuleOverride("block", partial(C2f, inner=ViewingLayer), ["stage3"]),
    "conv": ModuleOverride("conv", ViewingConv, ["stage4"]),
}
KINDS = [*OVERRIDES, "backbone", "neck", "head"]


def build_viewing_detector(kinds):
    """Build a contiguous detector with a module that calls `view` for each of `kinds`."""
    return ComposedDetector(
        ModelBuilder(overrides=[OVERRIDES[kind] for kind in kinds if kind in OVERRIDES]),
        class_count=1,
        backbone=ViewingBackbone if "backbone" in kinds else TinyBackbone,
        neck=partial(ViewingNeck if "neck" in kinds else PAN, widths_of=(2, 2, 2)),
        head=partial(ViewingHead if "head" in kinds else DecoupledHead, box_width=16),
        box_loss=CIoU(),
    )


def is_channels_last(x):
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


@pytest.mark.parametrize("kind", KINDS)
def test_user_module_with_view_trains_evaluates_and_fuses(kind):
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        build_viewing_detector([kind]).to(memory_format=torch.channels_last).compute_loss(IMAGES, TARGETS)

    detector = build_viewing_detector([kind])
    expected_state = copy.deepcopy(detector.state_dict())
    apply_memory_format(detector)
    torch.testing.assert_close(detector.state_dict(), expected_state, rtol=0, atol=0)
    assert_finite_gradients(detector, detector.compute_loss(IMAGES, TARGETS))
    fused = detector.eval().create_fused_copy()
    torch.testing.assert_close(fused.head.decode(fused(IMAGES)), detector.head.decode(detector(IMAGES)))


def test_conversion_preserves_the_outputs_and_gradients_of_a_user_module():
    reference, x = ViewingLayer(16).double(), create_noise(2, 16, 8, 8, dtype=torch.float64).requires_grad_()
    converted = copy.deepcopy(reference)
    apply_memory_format(converted)
    actual, expected = converted(x=x), reference(x.contiguous())
    assert is_channels_last(actual)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual.square().sum(), [x, *converted.parameters()]),
        torch.autograd.grad(expected.square().sum(), [x, *reference.parameters()]),
    )


def test_user_module_with_view_trains_with_cpu_kernels(monkeypatch):
    monkeypatch.setattr(dispatch, "MIN_ELEMENT_COUNT", 0)
    layer, x = ViewingLayer(16), create_noise(2, 16, 8, 8)
    apply_memory_format(layer)
    expected = layer(x)
    enable_cpu_kernels(layer)
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-4)


class DecodedDetector(nn.Module):
    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images):
        return self.detector.head.decode(self.detector(images))


@pytest.mark.slow
def test_user_modules_with_view_export_to_onnx_with_a_dynamic_batch():
    apply_memory_format(detector := build_viewing_detector(KINDS))
    model = DecodedDetector(detector.create_fused_copy()).eval()
    images = create_noise(3, 3, 64, 64)
    expected = model(images)
    program = torch.onnx.export(
        model, (IMAGES.contiguous(),), input_names=["images"], dynamic_shapes=({0: "batch"},), verbose=False
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    actual = session.run(None, {"images": images.contiguous().numpy()})
    torch.testing.assert_close(tuple(map(torch.from_numpy, actual)), expected, rtol=1e-4, atol=1e-4)


def test_builtin_layers_inside_and_after_a_user_module_stay_channels_last():
    detector, inputs = build_viewing_detector(["neck"]), []
    apply_memory_format(detector)
    for layer in (detector.neck.fine_down.conv, detector.head.box_towers[0][0].conv):
        assert is_channels_last(layer.weight)
        layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    detector(IMAGES)
    assert [is_channels_last(x) for x in inputs] == [True, True]


def test_supports_channels_last_attribute_disables_the_conversion_hooks():
    class ChannelsLastConv(nn.Conv2d):
        supports_channels_last = True

        def forward(self, x):
            return x

    layer = ChannelsLastConv(3, 4, 3)
    apply_memory_format(layer)
    assert is_channels_last(layer.weight) and layer(IMAGES) is IMAGES


@pytest.mark.parametrize("overrides", ["model=apple", "model=pear", "model=orchard", "model=yolov7_tiny"])
def test_builtin_detector_is_channels_last_without_hooks(overrides):
    with torch.device("meta"):
        detector = create_detector(overrides, load_pretrained=False)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in detector.modules())
    weights = [weight for weight in detector.parameters() if weight.ndim == 4]
    assert all(weight.is_contiguous(memory_format=torch.channels_last) for weight in weights)
