import pytest
import torch
from torch.nn import functional

from pomona.models.layers.convs.odconv import ODConv
from tests.models.helpers import create_noise, randomize_norms

INPUT = create_noise(3, 4, 7, 6, dtype=torch.float64)


def get_kernel_bank(conv):
    return conv.bank.view(-1, *conv.kernel_shape).permute(0, 1, 4, 2, 3)


def set_attention_logits(conv, bias):
    for name, parameter in conv.named_parameters():
        if name.startswith("by_"):
            torch.nn.init.constant_(parameter, bias if name.endswith("bias") else 0)


@pytest.mark.parametrize("size", [1, 3])
def test_single_kernel_with_saturated_gates_is_a_standard_convolution(size):
    conv = ODConv(4, 5, size, 2, kernels=1).double()
    set_attention_logits(conv, bias=100)
    torch.testing.assert_close(
        conv(INPUT), functional.conv2d(INPUT, get_kernel_bank(conv)[0], None, 2, size // 2)
    )


def test_zero_attention_logits_produce_an_eighth_of_the_mean_kernel():
    conv = ODConv(4, 5).double()
    set_attention_logits(conv, bias=0)
    torch.testing.assert_close(
        conv(INPUT), functional.conv2d(INPUT, get_kernel_bank(conv).mean(0) / 8, padding=1)
    )


def test_batch_matches_the_per_sample_formula():
    conv = randomize_norms(ODConv(4, 5, 3, 2).double(), INPUT)
    conv.temperature.fill_(2)
    for x, y in zip(INPUT.split(1), conv(INPUT), strict=True):
        (descriptor,) = conv.summary(x)
        inputs, outputs, positions = (
            (layer(descriptor) / 2).sigmoid() for layer in (conv.by_input, conv.by_output, conv.by_position)
        )
        mixture = (conv.by_kernel(descriptor) / 2).softmax(0)
        kernel = torch.einsum(
            "o,i,uv,n,noiuv->oiuv", outputs, inputs, positions.view(3, 3), mixture, get_kernel_bank(conv)
        )
        torch.testing.assert_close(y, functional.conv2d(x, kernel, None, 2, 1)[0])


@pytest.mark.parametrize(
    ("epoch", "epochs", "temperature"),
    [(0, 200, 30), (5, 200, 15.5), (10, 200, 1), (1, 20, 15.5), (19, 20, 1)],
)
def test_temperature_decays_linearly_and_is_in_the_state_dict(epoch, epochs, temperature):
    conv = ODConv(4, 5)
    assert conv.temperature == 1
    conv.anneal(epoch, epochs)
    assert conv.state_dict()["temperature"] == temperature
