"""The replacements of timm's layers compute the same function."""

import copy
import pickle

import pytest
import torch
from timm.layers import BatchNormAct2d
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn

from pomona.models.cpu_kernels import enable_cpu_kernels
from pomona.models.timm_kernels import replace_timm_layers
from pomona.ops import dispatch

pytestmark = pytest.mark.skipif(not dispatch.IS_SUPPORTED, reason="the CPU kernels require x86 Linux")
LAYERS = {
    "norm": lambda: nn.BatchNorm2d(8),
    "frozen norm": lambda: nn.BatchNorm2d(8).eval(),
    "cumulative norm": lambda: nn.BatchNorm2d(8, momentum=None),
    "hardswish": lambda: BatchNormAct2d(8, act_layer="hard_swish"),
    "relu6": lambda: BatchNormAct2d(8, act_layer="relu6"),
    "dropout": lambda: BatchNormAct2d(8, drop_layer=nn.Dropout),
    "excitation": lambda: SqueezeExcite(8, act_layer=nn.SiLU, gate_layer=nn.Hardsigmoid),
    "depthwise": lambda: nn.Conv2d(8, 8, 5, 2, 2, groups=8, bias=False),
    "frozen depthwise": lambda: nn.Conv2d(8, 8, 3, groups=8, bias=False).requires_grad_(False),
    "same padding": lambda: nn.Conv2d(8, 8, 3, padding="same", groups=8, bias=False),
}


def run_forward_backward(model, memory_format):
    torch.manual_seed(0)
    x = torch.randn(2, 8, 7, 6).contiguous(memory_format=memory_format).requires_grad_()
    y = model(x)
    y.sin().sum().backward()
    return [y, x.grad, *(parameter.grad for parameter in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_replacement_preserves_values_and_memory_format(monkeypatch, name, memory_format):
    monkeypatch.setattr(dispatch, "MIN_ELEMENT_COUNT", 0)
    original = nn.Sequential(LAYERS[name]())
    replace_timm_layers(replaced := copy.deepcopy(original))
    enable_cpu_kernels(replaced)
    assert type(replaced[0]) is not type(original[0])
    actual = run_forward_backward(pickle.loads(pickle.dumps(replaced)), memory_format)
    expected = run_forward_backward(original, memory_format)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert actual[0].stride() == expected[0].stride()  # else a `view` of the output could fail


def test_replacement_keeps_hooks():
    model = nn.Sequential(nn.BatchNorm2d(8))
    model[0].register_forward_hook(lambda _, x, y: torch.ones_like(y))
    replace_timm_layers(model)
    assert model(torch.randn(2, 8, 4, 4)).eq(1).all()
