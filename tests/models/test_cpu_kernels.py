"""`enable_cpu_kernels` on whole detectors."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.ops import dispatch
from tests.models.helpers import create_detector

pytestmark = pytest.mark.skipif(not dispatch.IS_SUPPORTED, reason="the CPU kernels require x86 Linux")
NUMBA_IMPORT_SCRIPT = """
import sys, torch
from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.models.layers.conv import ConvNormAct
layer, x = ConvNormAct(16, 16, 3), torch.randn(4, 16, 64, 64)
layer(x).sum().backward()
assert "numba" not in sys.modules
enable_cpu_kernels(layer)
layer(x)
assert "numba" in sys.modules and "timm" not in sys.modules
"""


class SmoothOps(TorchFunctionMode):
    """Replaces max pooling and ReLU, whose gradients are discontinuous, with smooth functions.

    Otherwise a rounding error that changes one argmax or one sign moves a detector's gradient by up to
    several percent, with the kernels or without them.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is functional.max_pool2d:
            return functional.avg_pool2d(*args, kwargs["stride"], kwargs["padding"])
        if function in (functional.relu, torch.Tensor.relu):
            return functional.softplus(args[0])
        return function(*args, **kwargs or {})


def compute_gradient(detector, images):
    """Return the gradient of a smooth loss with respect to all parameters, as one float64 vector."""
    torch.manual_seed(0)  # so that stochastic depth drops the same paths
    with SmoothOps():
        logits = detector(images)
    loss = logits.box_logits.square().mean() + logits.class_logits.sin().mean()
    gradients = torch.autograd.grad(loss, list(detector.parameters()))
    return torch.cat([gradient.flatten() for gradient in gradients]).double()


@pytest.mark.parametrize(
    "overrides",
    ["", "model/head=dyhead model/attention=dmixerp", "experiment=orchard model.backbone.pretrained=false"],
)
def test_detector_gradient_is_as_accurate_as_with_native_layers(monkeypatch, overrides):
    monkeypatch.setattr(dispatch, "MIN_ELEMENT_COUNT", 0)
    monkeypatch.setattr(dispatch, "IS_AVX2", True)  # so that every CPU tests the convolution kernels
    detector = create_detector(overrides)
    images = torch.rand(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    for name, parameter in detector.named_parameters():
        if name.endswith("field.bias"):
            nn.init.constant_(parameter, 0.3)  # bilinear sampling has no gradient at integer offsets
    expected = compute_gradient(copy.deepcopy(detector).double(), images.double())
    native = compute_gradient(detector, images)
    enable_cpu_kernels(detector)
    actual = compute_gradient(detector, images)

    assert not actual.equal(native)
    native_error = (native - expected).norm()
    assert native_error < 1e-3 * expected.norm()  # rounding only, so the next bound is meaningful
    assert (actual - expected).norm() < 4 * native_error


def test_enabling_preserves_tensors_keys_and_rng_state():
    detector = create_detector("model/backbone=timm model.backbone.name=test_efficientnet")
    expected, rng_state = detector.state_dict(keep_vars=True), torch.get_rng_state()
    for _ in range(2):
        enable_cpu_kernels(detector)
    actual = detector.state_dict(keep_vars=True)
    assert [(key, id(actual[key])) for key in actual] == [(key, id(expected[key])) for key in expected]
    assert torch.get_rng_state().equal(rng_state)
    convs = [module for module in detector.backbone.modules() if isinstance(module, nn.Conv2d)]
    assert convs and all(conv.use_cpu_kernels for conv in convs)


def test_numba_is_imported_only_after_enabling():
    subprocess.run([sys.executable, "-c", NUMBA_IMPORT_SCRIPT], check=True)
